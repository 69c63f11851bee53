// The speech view: a recording's transcript, which follows its player.

import { errorNotice, request, requestJson } from "./api.js";
import { busyLine, button, byId, download, element, notice } from "./dom.js";
import { acceptFiles, kindOf, loadSample } from "./files.js";
import { record } from "./microphone.js";
import { actionsRow, formFields } from "./snippets.js";
import { formatMs, timingsBar } from "./timings.js";

const ROUTE = "v1/audio/transcriptions";
const SUBTITLE_FORMATS = ["srt", "vtt"];
const ARROW_STEPS = { ArrowLeft: -1, ArrowRight: 1 };
const REFUSAL_ADVICE = "Choose another file, or change the settings.";

const transcript = byId("transcript");
const footer = byId("speech-footer");
let model;
let player;
/** Each is {start, node}, in order. */
let words = [];
let currentWord;
/** The AbortControllers of the transcription and of the microphone. */
let transcribing;
let recording;

const showNotice = (...nodes) => byId("speech-notice").replaceChildren(...nodes);

export function setModel(chosen) {
  model = chosen;
}

function readSettings() {
  const settings = { model: model.id, language: byId("language").value.trim(), prompt: byId("speech-prompt").value };
  return Object.fromEntries(Object.entries(settings).filter(([, value]) => value));
}

function toForm(body) {
  const form = new FormData();
  formFields(body).forEach(([name, value]) => form.append(name, value));
  return form;
}

function reset() {
  transcribing?.abort();
  if (player) URL.revokeObjectURL(player.src);
  words = [];
  byId("speech-empty").hidden = true;
  SUBTITLE_FORMATS.forEach((format) => (byId(`download-${format}`).hidden = true));
  [byId("player"), transcript, footer].forEach((node) => node.replaceChildren());
  showNotice();
}

function showPlayer(file) {
  const tag = kindOf(file) === "video" ? "video" : "audio";
  player = element(tag, { src: URL.createObjectURL(file), controls: true, ariaLabel: file.name });
  player.onerror = () => byId("player").replaceChildren(element("p", { className: "muted" }, `This browser cannot play ${file.name}.`));
  player.onseeked = followPlayer;
  player.onplay = followPlayer;
  byId("player").replaceChildren(player);
}

/** Marks the word that is being spoken, in every frame while the player plays. */
function followPlayer() {
  // A seek lands on a sample, which may be just before the word's start.
  const word = words.findLast(({ start }) => start <= player.currentTime + 0.01);
  if (word !== currentWord) {
    currentWord?.node.removeAttribute("aria-current");
    word?.node.setAttribute("aria-current", "true");
    word?.node.scrollIntoView({ block: "nearest" });
    currentWord = word;
  }
  if (!player.paused) requestAnimationFrame(followPlayer);
}

/** Shows the text with a button for each word. Only one of them is a tab stop; arrows reach the others. */
function showWords({ text, words: timedWords }) {
  let position = 0;
  for (const { word, start } of timedWords) {
    const index = text.indexOf(word, position);
    if (index < 0) continue;
    const seek = () => {
      player.currentTime = start;
      if (!player.error) player.play();
    };
    const node = Object.assign(button(word, seek, ""), { tabIndex: words.length ? -1 : 0 });
    transcript.append(text.slice(position, index), node);
    words.push({ start, node });
    position = index + word.length;
  }
  transcript.append(text.trim() ? text.slice(position) : "No speech was found.");
}

async function downloadSubtitles(file, settings, format) {
  const busy = busyLine("Writing subtitles");
  showNotice(busy);
  try {
    const response = await request(ROUTE, toForm({ ...settings, file, response_format: format }));
    download(await response.blob(), `${file.name.replace(/\.\w+$/, "")}.${format}`);
    busy.remove();
  } catch (error) {
    showNotice(errorNotice(error, REFUSAL_ADVICE));
  }
}

async function transcribe(file) {
  const liveText = file.name === "microphone.wav" ? transcript.textContent : "";
  reset();
  transcript.textContent = liveText;
  showPlayer(file);
  footer.replaceChildren(busyLine(`Transcribing ${file.name}`));
  transcribing = new AbortController();
  const settings = readSettings();
  const body = { ...settings, file, response_format: "verbose_json", timestamp_granularities: ["word"] };
  const call = {
    route: ROUTE,
    body,
    isForm: true,
    pythonMethod: "audio.transcriptions.create",
    pythonResult: "text",
    grpcPort: model.grpc_port,
    grpcMethod: "Transcribe",
    grpcMessages: [{ config: { ...settings, timestamps: "TIMESTAMPS_WORDS" } }, { audio: file }],
  };
  try {
    const result = await requestJson(ROUTE, toForm({ ...body, include_timings: true }), transcribing.signal);
    transcript.replaceChildren();
    showWords(result);
    const summary = `${formatMs(result.timings.total_ms)} for ${formatMs(1000 * result.duration)} of audio`;
    const buttons = [button("Retry", () => transcribe(file)), button("Save the recording", () => download(file, file.name))];
    footer.replaceChildren(timingsBar(result.timings), actionsRow(summary, call, ...buttons));
    for (const format of SUBTITLE_FORMATS) {
      Object.assign(byId(`download-${format}`), { hidden: false, onclick: () => downloadSubtitles(file, settings, format) });
    }
  } catch (error) {
    if (error.name === "AbortError") return;
    footer.replaceChildren();
    showNotice(errorNotice(error, REFUSAL_ADVICE, button("Retry", () => transcribe(file), "")));
  }
}

async function listen() {
  reset();
  recording = new AbortController();
  byId("record").textContent = "Stop recording";
  byId("choose-recording").disabled = true;
  footer.replaceChildren(busyLine("Listening. The text comes at each pause."));
  const showText = (text) => {
    transcript.textContent = text;
    byId("speech-scroller").scrollTop = byId("speech-scroller").scrollHeight;
  };
  const { file, error } = await record(readSettings(), showText, recording.signal).catch((error) => ({ error }));
  recording = undefined;
  byId("record").textContent = "Use the microphone";
  byId("choose-recording").disabled = false;
  footer.replaceChildren();
  // The live text has no word times.
  if (file) transcribe(file);
  if (error) showNotice(errorNotice(error, "Check the settings, and that this page may use a microphone."));
}

acceptFiles(byId("speech"), byId("speech-file"), byId("choose-recording"), (files) => {
  if (recording) return showNotice(notice("The microphone is on", "Stop recording, then add the file again."));
  if (files.length) transcribe(files[0]);
  if (files.length > 1) showNotice(notice("One recording at a time", `This is ${files[0].name}. For many, run triptych transcribe.`));
});
byId("record").onclick = () => (recording ? recording.abort() : listen());
byId("speech-sample").onclick = async () => {
  byId("choose-recording").focus();
  transcribe(await loadSample("speech.mp3"));
};
transcript.onkeydown = (event) => {
  const index = words.findIndex(({ node }) => node === event.target);
  const next = words[index + ARROW_STEPS[event.key]];
  if (!next) return;
  event.target.tabIndex = -1;
  next.node.tabIndex = 0;
  next.node.focus();
};
