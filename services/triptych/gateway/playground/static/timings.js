// Shows where a request's time went, from the `timings` of its response.

import { element } from "./dom.js";

const PHASES = [
  { name: "preprocess", label: "Preprocessing", fields: ["gateway_ms", "fetch_ms", "preprocess_ms"] },
  { name: "encoder", label: "Encoder", fields: ["encoder_queue_ms", "encode_ms"] },
  { name: "queue", label: "Queue", fields: ["queue_ms"] },
  { name: "prefill", label: "Prefill", fields: ["prefill_ms"] },
  { name: "decode", label: "Decoding", fields: ["decode_ms"] },
];

export const formatMs = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

function describeEncoder({ encoder_items: numItems, encoder_cache_hits: numHits }, ms) {
  if (numHits === numItems) return `skipped (${numHits} cached)`;
  return numHits ? `${formatMs(ms)} (${numHits} of ${numItems} cached)` : formatMs(ms);
}

export function timingsBar(timings) {
  const bar = element("div", { className: "bar", ariaHidden: "true" });
  const legend = element("ul", { className: "legend" });
  for (const { name, label, fields } of PHASES) {
    const ms = fields.reduce((sum, field) => sum + timings[field], 0);
    const isEncoder = name === "encoder";
    if (!(isEncoder ? timings.encoder_items : ms)) continue;
    const segment = element("span");
    segment.style.flexGrow = ms;
    const entry = element("li", {}, `${label} ${isEncoder ? describeEncoder(timings, ms) : formatMs(ms)}`);
    segment.dataset.phase = name;
    entry.dataset.phase = name;
    bar.append(segment);
    legend.append(entry);
  }
  return element("figure", { className: "timings", ariaLabel: "Where the time went" }, bar, legend);
}
