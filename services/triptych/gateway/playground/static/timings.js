// Shows where a request's time went, from the `timings` of its response.

import { element } from "./dom.js";

export const formatMs = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

/** Returns the phases that a request went through, each as [name, milliseconds, text]. */
function phasesOf(timings) {
  const { encoder_items: numItems, encoder_cache_hits: numHits } = timings;
  const phase = (name, label, ms, note = "") => [name, ms, `${label} ${formatMs(ms)}${note}`];
  const preprocessMs = timings.gateway_ms + timings.fetch_ms + timings.preprocess_ms;
  const encoderMs = timings.encoder_queue_ms + timings.encode_ms;
  const phases = [];
  if (numHits < numItems) {
    const note = numHits ? ` (${numHits} of ${numItems} cached)` : "";
    phases.push(phase("preprocess", "Preprocessing", preprocessMs), phase("encoder", "Encoder", encoderMs, note));
  } else {
    // The encoder's time was only the lookup in its cache.
    phases.push(phase("preprocess", "Preprocessing", preprocessMs + encoderMs));
    if (numItems) phases.push(["encoder", 0, `Encoder skipped (${numHits} cached)`]);
  }
  if (timings.prefill_ms) {
    phases.push(phase("queue", "Queue", timings.queue_ms), phase("prefill", "Prefill", timings.prefill_ms));
  }
  if (timings.decode_ms) phases.push(phase("decode", "Decoding", timings.decode_ms));
  return phases;
}

export function timingsBar(timings) {
  const bar = element("div", { className: "bar", ariaHidden: "true" });
  const legend = element("ul", { className: "legend" });
  for (const [name, ms, text] of phasesOf(timings)) {
    const segment = element("span", { hidden: !ms });
    segment.style.flexGrow = ms;
    const entry = element("li", {}, text);
    segment.dataset.phase = name;
    entry.dataset.phase = name;
    bar.append(segment);
    legend.append(entry);
  }
  return element("figure", { className: "timings", ariaLabel: "Where the time went" }, bar, legend);
}
