// Writes a request as a command or a program that makes it again.
//
// A call is {route, body, pythonMethod, pythonResult, grpcPort, grpcMethod, grpcMessages}, and has
// `isForm` if its body is a form. A `File` in it is read from the folder in which the code runs.

import { apiKey, urlOf } from "./api.js";
import { button, byId, element } from "./dom.js";

const KEY_VARIABLE = "TRIPTYCH_API_KEY";
const shellQuote = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const keyOption = () => (apiKey() ? ` -H "Authorization: Bearer $${KEY_VARIABLE}"` : "");

/** Returns a command with JSON values on its standard input, after the lines that read their files. */
function withJsonInput(command, values, filePrefix) {
  const files = [];
  const marker = `file${Math.random().toString(36).slice(2)}`;
  const markFile = (_, value) => (value instanceof File ? `${filePrefix}${marker}${files.push(value)}` : value);
  const json = values.map((value) => JSON.stringify(value, markFile, 2)).join("\n");
  const input = json.replace(/[\\$`]/g, "\\$&").replaceAll(marker, () => "$FILE");
  const reads = files.map((file, index) => `FILE${index + 1}=$(base64 < ${shellQuote(file.name)} | tr -d '\\n')`);
  return [...reads, `${command} <<JSON`, input, "JSON"].join("\n");
}

function curl({ route, body, isForm }) {
  const command = `curl ${shellQuote(urlOf(route).href)}${keyOption()}`;
  if (!isForm) return withJsonInput(`${command} -H 'Content-Type: application/json' -d @-`, [body], "data:;base64,");
  const options = formFields(body).map(([name, value]) =>
    value instanceof File
      ? `--form ${shellQuote(`${name}=@"${value.name.replace(/["\\]/g, "\\$&")}"`)}`
      : `--form-string ${shellQuote(`${name}=${value}`)}`,
  );
  return [command, ...options].join(" \\\n  ");
}

/** Returns the [name, value] pairs of the form that a body stands for. */
export const formFields = (body) =>
  Object.entries(body).flatMap(([name, value]) =>
    Array.isArray(value) ? value.map((each) => [`${name}[]`, each]) : [[name, value]],
  );

function grpcurl({ grpcPort, grpcMethod, grpcMessages }) {
  const transport = location.protocol === "https:" ? "" : " -plaintext";
  const address = shellQuote(`${location.hostname}:${grpcPort}`);
  const command = `grpcurl${transport}${keyOption()} -d @ ${address} triptych.v1.InferenceService/${grpcMethod}`;
  return withJsonInput(command, grpcMessages, "");
}

function pythonLiteral(value, indent, fileFunction) {
  if (value instanceof File) return `${fileFunction}(${JSON.stringify(value.name)})`;
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = `${indent}    `;
  const isList = Array.isArray(value);
  const items = Object.entries(value).map(
    ([key, each]) => (isList ? "" : `${JSON.stringify(key)}: `) + pythonLiteral(each, inner, fileFunction),
  );
  const [open, close] = isList ? "[]" : "{}";
  if (items.join(", ").length < 80) return open + items.join(", ") + close;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}

function python({ body, isForm, pythonMethod, pythonResult }) {
  const fileFunction = isForm ? "Path" : "data_url";
  const keywords = Object.entries(body)
    .map(([name, value]) => `    ${name}=${pythonLiteral(value, "    ", fileFunction)},\n`)
    .join("");
  const hasDataUrl = keywords.includes("data_url(");
  const imports = [
    hasDataUrl && "import base64",
    apiKey() && "import os",
    (hasDataUrl || isForm) && "from pathlib import Path",
    "from openai import OpenAI",
  ];
  const key = apiKey() ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  const paragraphs = [
    imports.filter(Boolean).join("\n"),
    hasDataUrl && 'def data_url(name):\n    return "data:;base64," + base64.b64encode(Path(name).read_bytes()).decode()',
    `client = OpenAI(base_url=${JSON.stringify(urlOf("v1").href)}, api_key=${key})`,
    `response = client.${pythonMethod}(\n${keywords})\nprint(response.${pythonResult})`,
  ];
  return paragraphs.filter(Boolean).join("\n\n");
}

async function show(language, code) {
  byId("snippet-code").value = `${code}\n`;
  // Only a page on localhost or HTTPS has the clipboard.
  const isCopied = await navigator.clipboard?.writeText(`${code}\n`).then(() => true, () => false);
  byId("snippet-title").textContent = isCopied ? `Copied as ${language}` : `Copy this ${language} code`;
  const keyHint = apiKey() ? ` Put the key in ${KEY_VARIABLE}.` : "";
  byId("snippet-hint").textContent = `Run it in the folder that has any files that it names.${keyHint}`;
  byId("snippet").showModal();
  if (!isCopied) byId("snippet-code").select();
}

/** Returns the row under a result: its summary, any further buttons, and those that copy its call. */
export function actionsRow(summary, call, ...buttons) {
  const copyButtons = Object.entries({ curl, Python: python, grpcurl }).map(([language, write]) =>
    Object.assign(button(language, () => show(language, write(call))), { ariaLabel: `Copy as ${language}` }),
  );
  const copyAs = element("span", {}, element("span", { ariaHidden: "true" }, "Copy as "), ...copyButtons);
  return element("div", { className: "actions" }, element("span", { className: "summary" }, summary, " ", ...buttons), copyAs);
}
