// Calls the server's public routes, and describes their failures.

import { notice } from "./dom.js";

/** Gets the event "unreachable" or "unauthorized" whenever a call finds the server so. */
export const serverEvents = new EventTarget();
export const apiKey = () => sessionStorage.getItem("api-key") ?? "";
/** Routes are relative to the page, so that they hold under a proxy's prefix. */
export const urlOf = (route) => new URL(route, new URL("..", import.meta.url));

/** A refusal or a failure. Its `status` is 0 if the connection was lost. */
export class ApiError extends Error {
  constructor(status, message, param = "") {
    super(message);
    this.status = status;
    this.param = param;
  }
}

function lostConnection(error) {
  if (error?.name === "AbortError") return error;
  serverEvents.dispatchEvent(new Event("unreachable"));
  return new ApiError(0, "the server does not answer");
}

/** Returns a route's successful response. A `body`, which is a form or a JSON value, makes it a POST. */
export async function request(route, body, signal) {
  const headers = apiKey() ? { Authorization: `Bearer ${apiKey()}` } : {};
  const method = body ? "POST" : "GET";
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(urlOf(route), { method, headers, body, signal }).catch((error) => {
    throw lostConnection(error);
  });
  if (response.ok) return response;
  if (response.status === 401) serverEvents.dispatchEvent(new Event("unauthorized"));
  // A proxy's error is not JSON.
  const refusal = await response.json().catch(() => null);
  throw new ApiError(response.status, refusal?.error?.message ?? `the status was ${response.status}`, refusal?.error?.param ?? "");
}

export async function requestJson(route, body, signal) {
  const response = await request(route, body, signal);
  return response.json().catch((error) => {
    throw lostConnection(error);
  });
}

/** Yields the JSON of each server-sent event of a route. */
export async function* streamEvents(route, body, signal) {
  const response = await request(route, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read().catch((error) => {
      throw lostConnection(error);
    });
    if (done) throw lostConnection();
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(503, event.error.message);
      yield event;
    }
  }
}

const TITLES_AND_ADVICE = {
  0: ["The connection was lost", "Check that it is running, then try again."],
  401: ["The key was not accepted", "Enter the server's key, then try again."],
  413: ["That is too large", "Choose a smaller file."],
  429: ["The server is busy", "Try again in a moment."],
  500: ["The server failed on this request", "Try again. The server's log has the cause."],
  503: ["The server could not finish", "Try again in a moment."],
};

/** Returns a notice that says what went wrong and what to do. `advice` is for a refusal of the input. */
export function errorNotice(error, advice, action) {
  const defaultTitle = error instanceof ApiError ? "The server refused this request" : "That did not work";
  const [title, remedy] = TITLES_AND_ADVICE[error.status] ?? [defaultTitle, advice];
  const cause = error.message.replace(/^(messages|input)\b\S*: /, "").replace(/\.$/, "");
  return notice(title, `${cause.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1))}. ${remedy}`, action);
}
