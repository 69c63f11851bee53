// The chat view: a conversation with attachments, whose answers stream.

import { errorNotice, streamEvents } from "./api.js";
import { chatCall } from "./chat-call.js";
import { busyLine, button, byId, element, notice } from "./dom.js";
import { acceptFiles, kindOf, loadSample, readDataUrl, thumbnail } from "./files.js";
import { actionsRow } from "./snippets.js";
import { formatMs, timingsBar } from "./timings.js";

const KINDS = {
  image: { label: "Picture", plural: "pictures", accept: "image/*,.heic,.heif" },
  video: { label: "Video", plural: "videos", accept: "video/*,.mkv" },
  file: { label: "PDF", plural: "PDFs", accept: ".pdf" },
  audio: { label: "Audio", plural: "recordings", accept: "audio/*" },
};
const MAX_FILE_BYTES = 256 * 2 ** 20;
const ENDINGS = { length: "cut off at the token limit", repetition: "stopped for repeating itself" };
const REFUSAL_ADVICE = "Change the message or the settings, or start a new chat.";

const log = byId("chat-log");
const message = byId("message");
const dataUrls = new WeakMap();
let model;
/** Each is {question, files, answer, reasoning, node}. */
let turns = [];
let attachedFiles = [];
/** The AbortController of the answer that is streaming. */
let streaming;

const takenKinds = () => Object.keys(KINDS).filter((kind) => model.inputs.includes(kind));
const listOf = (kinds) => new Intl.ListFormat("en", { type: "disjunction" }).format(kinds.map((kind) => KINDS[kind].plural));
const showNotice = (...nodes) => byId("chat-notice").replaceChildren(...nodes);

export function setModel(chosen) {
  model = chosen;
  const takesPictures = model.inputs.includes("image");
  byId("chat-files").accept = takenKinds().map((kind) => KINDS[kind].accept).join();
  byId("attach").hidden = !takenKinds().length;
  byId("detail-field").hidden = !takesPictures;
  byId("chat-sample").hidden = !takesPictures;
  byId("chat-title").textContent = takesPictures ? "Ask about a picture" : "Start a conversation";
  const cacheHint = takesPictures ? " Then ask again: the second answer skips the encoder." : "";
  byId("chat-hint").textContent = takenKinds().length ? `Drop, paste or attach ${listOf(takenKinds())}.${cacheHint}` : "";
}

function fileChip(file, removeButton) {
  const kind = kindOf(file);
  const preview = kind === "image" ? thumbnail(file) : element("span", { className: "kind" }, KINDS[kind].label);
  return element("li", { title: file.name }, preview, element("span", {}, file.name), removeButton);
}

function setAttachedFiles(files) {
  attachedFiles = files;
  const chips = files.map((file) => {
    const remove = button("×", () => {
      setAttachedFiles(attachedFiles.filter((each) => each !== file));
      message.focus();
    });
    remove.ariaLabel = `Remove ${file.name}`;
    return fileChip(file, remove);
  });
  byId("attachments").replaceChildren(...chips);
}

function refusalOf(file) {
  if (!takenKinds().includes(kindOf(file))) {
    const hasSpeech = kindOf(file) === "audio" && document.querySelector('a[href="#speech"]:not([hidden])');
    return `${model.id} takes ${listOf(takenKinds()) || "only text"}.${hasSpeech ? " Recordings go under Speech." : ""}`;
  }
  return file.size > MAX_FILE_BYTES ? "It is over 256 MiB. Choose a shorter or smaller one." : "";
}

function attach(files) {
  showNotice(...files.filter(refusalOf).slice(0, 3).map((file) => notice(`${file.name} was not attached`, refusalOf(file))));
  setAttachedFiles([...attachedFiles, ...files.filter((file) => !refusalOf(file))]);
  message.focus();
}

function setDraft(text) {
  message.value = text;
  message.dispatchEvent(new Event("input"));
}

function setStreaming(controller) {
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  streaming = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  log.ariaBusy = Boolean(controller);
  if (hadFocus) message.focus();
}

/** Changes the conversation, and follows its end unless the reader has scrolled up. */
function updateLog(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

async function withDataUrls(body) {
  for (const file of turns.flatMap((turn) => turn.files)) {
    if (!dataUrls.has(file)) dataUrls.set(file, await readDataUrl(file));
  }
  return JSON.parse(JSON.stringify(body, (_, value) => (value instanceof File ? dataUrls.get(value) : value)));
}

function summarize({ usage, timings, finishReason }) {
  const rate = usage.completion_tokens > 1 && Math.round((1000 * (usage.completion_tokens - 1)) / timings.decode_ms);
  const facts = [formatMs(timings.total_ms), `${usage.completion_tokens} tokens`, rate && `${rate} a second`];
  return [...facts, ENDINGS[finishReason]].filter(Boolean).join(" · ");
}

/** Streams the answer to the last turn into `reply`, and returns its usage, timings and finish reason. */
async function streamAnswer(call, turn, reply, signal) {
  const reasoning = element("p", { dir: "auto" });
  const fold = element("details", { className: "reasoning", hidden: true }, element("summary", {}, "Reasoning"), reasoning);
  const answer = element("p", { className: "answer", dir: "auto" });
  const busy = busyLine(turn.files.length ? "Reading the attachments" : "Thinking");
  reply.replaceChildren(fold, answer, busy);
  log.scrollTop = log.scrollHeight;
  const result = {};
  try {
    const options = { stream: true, stream_options: { include_usage: true }, include_timings: true };
    for await (const chunk of streamEvents(call.route, { ...(await withDataUrls(call.body)), ...options }, signal)) {
      const [choice] = chunk.choices;
      turn.reasoning += choice?.delta.reasoning ?? "";
      turn.answer += choice?.delta.content ?? "";
      result.finishReason ??= choice?.finish_reason;
      result.usage = chunk.usage ?? result.usage;
      result.timings = chunk.timings ?? result.timings;
      updateLog(() => {
        fold.hidden = !turn.reasoning.trim();
        reasoning.textContent = turn.reasoning.trim();
        answer.textContent = turn.answer.trimStart();
        if (turn.answer) busy.remove();
      });
    }
    return result;
  } finally {
    busy.remove();
  }
}

/** Moves the last turn, which got no answer, back into the composer. */
function restoreDraft() {
  const { question, files, node } = turns.pop();
  node.remove();
  byId("chat-empty").hidden = turns.length > 0;
  setDraft([question, message.value].filter(Boolean).join("\n"));
  setAttachedFiles([...files, ...attachedFiles]);
}

/** Makes a refusal of an attachment begin with the file's name, in place of its path in the request. */
function namingFile(error, call) {
  const [, messageIndex, partIndex] = error.param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  const part = call?.body.messages[messageIndex]?.content[partIndex];
  const file = part?.[part.type]?.url ?? part?.file?.file_data;
  if (file) error.message = error.message.replace(/^(messages\S*: )?/, () => `${file.name}: `);
  return error;
}

async function answerLastTurn() {
  if (streaming) return;
  const turn = turns.at(-1);
  const reply = turn.node.lastChild;
  const previous = { answer: turn.answer, reasoning: turn.reasoning };
  const previousNodes = [...reply.children];
  Object.assign(turn, { answer: "", reasoning: "" });
  const retry = () => {
    message.focus();
    answerLastTurn();
  };
  const retryButton = button("Retry", retry, "quiet retry");
  showNotice();
  setStreaming(new AbortController());
  let call;
  try {
    call = chatCall(model, turns);
    const result = await streamAnswer(call, turn, reply, streaming.signal);
    updateLog(() => reply.append(timingsBar(result.timings), actionsRow(summarize(result), call, retryButton)));
  } catch (error) {
    if (!turns.includes(turn)) return;
    const isStopped = error.name === "AbortError";
    if (!isStopped) showNotice(errorNotice(namingFile(error, call), REFUSAL_ADVICE));
    if (turn.answer || turn.reasoning) {
      updateLog(() => reply.append(actionsRow(isStopped ? "Stopped" : "Interrupted", call, retryButton)));
    } else if (previousNodes.length) {
      Object.assign(turn, previous);
      reply.replaceChildren(...previousNodes);
    } else {
      restoreDraft();
    }
  } finally {
    setStreaming(undefined);
  }
}

function send() {
  const question = message.value.trim();
  if (streaming || !(question || attachedFiles.length)) return;
  const chips = element("ul", { className: "attachments" }, ...attachedFiles.map((file) => fileChip(file)));
  const asked = element("div", { className: "question" }, chips, element("p", { dir: "auto" }, question));
  const node = element("article", { className: "turn" }, asked, element("div"));
  turns.push({ question, files: attachedFiles, node });
  byId("chat-empty").hidden = true;
  log.append(node);
  setDraft("");
  setAttachedFiles([]);
  answerLastTurn();
}

acceptFiles(byId("chat"), byId("chat-files"), byId("attach"), attach);
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("chat").hidden && !byId("snippet").open) streaming?.abort();
});
byId("stop").onclick = () => streaming?.abort();
byId("new-chat").onclick = () => {
  turns = [];
  streaming?.abort();
  byId("chat-empty").hidden = false;
  log.replaceChildren(byId("chat-empty"));
  showNotice();
  message.focus();
};
byId("chat-sample").onclick = async () => {
  attach([await loadSample("boat.png")]);
  setDraft(message.value || "What is in this picture?");
  send();
};
