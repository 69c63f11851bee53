// Connects to the server, asks for its key if it has one, and shows the views that its models allow.

import { apiKey, request, requestJson, serverEvents } from "./api.js";
import * as chat from "./chat.js";
import { byId, element } from "./dom.js";
import * as search from "./search.js";
import * as speech from "./speech.js";

const VIEWS = [
  { id: "chat", task: "generate", module: chat },
  { id: "speech", task: "transcribe", module: speech },
  { id: "search", task: "embed", module: search },
];
const POLL_MS = 2000;

let offeredViews = [];
let needsKey = false;
let isConnecting = false;

function showCurrentView() {
  const current = offeredViews.find(({ id }) => location.hash === `#${id}`) ?? offeredViews[0];
  byId("key-form").hidden = !needsKey;
  byId("loading").hidden = needsKey || Boolean(current);
  for (const view of VIEWS) {
    const link = document.querySelector(`nav a[href="#${view.id}"]`);
    link.hidden = needsKey || !offeredViews.includes(view);
    link.ariaCurrent = view === current ? "page" : null;
    byId(view.id).hidden = needsKey || view !== current;
  }
}

function offerModels(cards) {
  const withoutAliases = cards.filter(({ id, root }) => id === root);
  offeredViews = [];
  for (const view of VIEWS) {
    const models = withoutAliases.filter(({ tasks }) => tasks.includes(view.task));
    if (!models.length) continue;
    offeredViews.push(view);
    const select = byId(`${view.id}-model`);
    const chosenId = select.value;
    select.replaceChildren(...models.map(({ id }) => element("option", { value: id, selected: id === chosenId }, id)));
    select.onchange = () => view.module.setModel(models[select.selectedIndex]);
    if (select.value !== chosenId) select.onchange();
  }
  showCurrentView();
}

/** Lists the models, again and again until the server is ready or wants a key. */
async function connect() {
  if (isConnecting) return;
  isConnecting = true;
  while (!needsKey) {
    try {
      offerModels((await requestJson("v1/models")).data);
      await request("health");
      offerModels((await requestJson("v1/models")).data);
      if (!offeredViews.length) {
        byId("loading").replaceChildren(
          element("h2", {}, "Nothing to try here"),
          element("p", {}, "This server's models only rerank. Call /v1/rerank, or also serve a chat, speech or embedding model."),
        );
      }
      break;
    } catch (error) {
      if (needsKey) break;
      byId("connection").textContent = error.status
        ? "The server is loading its models. This page goes on once they are ready."
        : "The server does not answer. This page keeps trying, and keeps what you typed.";
      await new Promise((resume) => setTimeout(resume, POLL_MS));
    }
  }
  byId("connection").textContent = "";
  isConnecting = false;
}

function askForKey() {
  needsKey = true;
  byId("key-error").textContent = apiKey() ? "The server did not accept that key." : "";
  showCurrentView();
  byId("key").focus();
  byId("key").select();
}

/** Makes the marked fields survive a reload of the tab. */
function keepFields() {
  for (const field of document.querySelectorAll("[data-keep]")) {
    field.value = sessionStorage.getItem(field.id) ?? field.value;
    field.addEventListener("input", () => sessionStorage.setItem(field.id, field.value));
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").ariaPressed = theme === "dark";
}

setTheme(localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
byId("theme").onclick = () => {
  setTheme(byId("theme").ariaPressed === "true" ? "light" : "dark");
  localStorage.setItem("theme", document.documentElement.dataset.theme);
};
if (matchMedia("(max-width: 52rem)").matches) {
  document.querySelectorAll("aside details").forEach((details) => (details.open = false));
}
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("api-key", byId("key").value.trim());
  needsKey = false;
  connect();
};
serverEvents.addEventListener("unreachable", connect);
serverEvents.addEventListener("unauthorized", askForKey);
addEventListener("hashchange", showCurrentView);
keepFields();
connect();
