// The search view: ranks pictures, or texts if the model takes no pictures, by their cosine with a query.

import { errorNotice, requestJson } from "./api.js";
import { busyLine, byId, element, notice } from "./dom.js";
import { acceptFiles, kindOf, loadSample, readDataUrl, thumbnail } from "./files.js";
import { actionsRow } from "./snippets.js";
import { formatMs, timingsBar } from "./timings.js";

const ROUTE = "v1/embeddings";
const MAX_PICTURES = 1000;
const PICTURES_AT_ONCE = 4;
const SAMPLE_PICTURES = ["house.png", "stop-sign.png", "chart.png", "boat.png", "night.png", "apple.png"];
const SAMPLE_TEXTS = ["Bread needs yeast to rise.", "The moon circles the earth.", "Wind fills the sails of a yacht."];
const SAMPLE_QUERY = "a boat on the sea";

const footer = byId("search-footer");
let model;
/** Each is {node, score, file, vector, modelId}. */
let pictures = [];
/** The AbortController of the latest update. */
let updating;

const takesPictures = () => model.inputs.includes("image");
const showNotice = (...nodes) => byId("search-notice").replaceChildren(...nodes);
const dot = (first, second) => first.reduce((sum, value, index) => sum + value * second[index], 0);
const cosine = (first, second) => dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second));

export function setModel(chosen) {
  model = chosen;
  byId("picture-field").hidden = !takesPictures();
  byId("texts-field").hidden = takesPictures();
  byId("search-hint").textContent = takesPictures()
    ? "Drop some pictures here, then describe one of them."
    : "Write some texts in the panel, one on each line, then ask about one of them.";
  update();
}

function card(label, image) {
  const score = element("span", { className: "score" });
  const caption = element("p", {}, element("span", { className: "grow", dir: "auto" }, label), score);
  return { score, node: element("li", { className: image ? "card" : "card text" }, image, caption) };
}

function show(items) {
  byId("search-empty").hidden = items.length > 0;
  byId("results").replaceChildren(...items.map(({ node }) => node));
}

async function embedPicture(picture, signal) {
  try {
    const body = { model: model.id, input: { image: await readDataUrl(picture.file) } };
    const { data } = await requestJson(ROUTE, body, signal);
    Object.assign(picture, { vector: data[0].embedding, modelId: body.model });
  } catch (error) {
    const isAboutTheFile = error.name !== "AbortError" && [400, 413, undefined].includes(error.status);
    if (!isAboutTheFile) throw error;
    pictures = pictures.filter((each) => each !== picture);
    picture.node.remove();
    error.message = `${picture.file.name} was left out: ${error.message.replace(/^input\S*: /, "")}`;
    byId("search-notice").append(errorNotice(error, "The other pictures are searched."));
  }
}

async function embedPictures(signal) {
  const pending = pictures.filter(({ modelId }) => modelId !== model.id);
  const work = async () => {
    while (pending.length) {
      footer.replaceChildren(busyLine(`Embedding pictures: ${pending.length} to go`));
      await embedPicture(pending.shift(), signal);
    }
  };
  await Promise.all(Array.from({ length: PICTURES_AT_ONCE }, work));
}

async function rank(query, items, texts, signal) {
  footer.replaceChildren(busyLine("Searching"));
  const body = { model: model.id, input: [query, ...texts] };
  const { data, timings } = await requestJson(ROUTE, { ...body, include_timings: true }, signal);
  const scored = items.map((item, index) => [cosine(data[0].embedding, item.vector ?? data[1 + index].embedding), item]);
  scored.sort(([first], [second]) => second - first);
  scored.forEach(([score, item]) => (item.score.textContent = score.toFixed(3)));
  show(scored.map(([, item]) => item));
  const call = {
    route: ROUTE,
    body,
    pythonMethod: "embeddings.create",
    pythonResult: "data[0].embedding",
    grpcPort: model.grpc_port,
    grpcMethod: "Embed",
    grpcMessages: [{ inputs: body.input.map((text) => ({ text })) }],
  };
  footer.replaceChildren(timingsBar(timings), actionsRow(`${items.length} ranked by cosine in ${formatMs(timings.total_ms)}`, call));
}

/** Embeds what has no vector yet, and ranks everything if there is a query. */
async function update() {
  updating?.abort();
  updating = new AbortController();
  const { signal } = updating;
  const texts = takesPictures() ? [] : byId("texts").value.split("\n").filter((line) => line.trim());
  const currentItems = () => (takesPictures() ? pictures : texts.map((text) => card(text)));
  currentItems().forEach(({ score }) => score.replaceChildren());
  show(currentItems());
  try {
    if (takesPictures()) await embedPictures(signal);
    footer.replaceChildren();
    show(currentItems());
    const query = byId("query").value.trim();
    if (query && currentItems().length) await rank(query, currentItems(), texts, signal);
  } catch (error) {
    if (signal.aborted) return;
    updating.abort();
    footer.replaceChildren();
    showNotice(errorNotice(error, "Shorten the query or the texts, then search again."));
  }
}

function addPictures(files) {
  if (!takesPictures()) return showNotice(notice("This model takes no pictures", "Write texts in the panel, or choose another model."));
  const added = files.filter((file) => kindOf(file) === "image").slice(0, MAX_PICTURES - pictures.length);
  const leftOut = files.filter((file) => !added.includes(file));
  showNotice();
  if (leftOut.length) {
    const others = leftOut.length > 1 ? ` and ${leftOut.length - 1} more` : "";
    showNotice(notice(`Left out: ${leftOut[0].name}${others}`, `Only pictures are searched, up to ${MAX_PICTURES}.`));
  }
  pictures.push(...added.map((file) => ({ file, ...card(file.name, thumbnail(file)) })));
  update();
}

acceptFiles(byId("search"), byId("search-files"), byId("add-pictures"), addPictures);
byId("search-form").onsubmit = (event) => {
  event.preventDefault();
  showNotice();
  update();
};
byId("clear-pictures").onclick = () => {
  pictures = [];
  showNotice();
  update();
};
byId("search-sample").onclick = async () => {
  byId("query").value ||= SAMPLE_QUERY;
  byId("query").focus();
  if (takesPictures()) return addPictures(await Promise.all(SAMPLE_PICTURES.map(loadSample)));
  byId("texts").value ||= SAMPLE_TEXTS.join("\n");
  update();
};
