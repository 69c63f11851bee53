// Builds a conversation's request, for the route and for gRPC. Attachments stay `File` objects.

import { byId } from "./dom.js";
import { kindOf } from "./files.js";

const SAMPLING_FIELDS = ["temperature", "top_p", "max_tokens", "seed"];

function restPart(file, detail) {
  switch (kindOf(file)) {
    case "image":
      return { type: "image_url", image_url: { url: file, detail } };
    case "video":
      return { type: "video_url", video_url: { url: file } };
    case "audio":
      return { type: "audio_url", audio_url: { url: file } };
    default:
      return { type: "file", file: { file_data: file, filename: file.name, detail } };
  }
}

function grpcPart(file, detail) {
  const kind = kindOf(file);
  const source = { data: file };
  if (detail === "low" && (kind === "image" || kind === "file")) source.detail = "IMAGE_DETAIL_LOW";
  if (kind === "file") source.filename = file.name;
  return { [kind]: source };
}

function readSchema() {
  const text = byId("schema").value.trim();
  try {
    return text ? JSON.parse(text) : undefined;
  } catch (error) {
    throw new Error(`the JSON schema in the settings is not JSON (${error.message})`);
  }
}

function readSampling() {
  const sampling = {};
  for (const name of SAMPLING_FIELDS) {
    const input = byId(name);
    if (input.validity.badInput) throw new Error(`the setting ${name} is not a number`);
    if (input.value) sampling[name] = input.valueAsNumber;
  }
  return sampling;
}

/** Returns the call, as snippets.js describes it, that answers the last of `turns` with the page's settings. */
export function chatCall(model, turns) {
  const messages = turns.flatMap(({ question, files, answer, reasoning }) => [
    { role: "user", text: question, files },
    { role: "assistant", text: answer, files: [], reasoning: reasoning || undefined },
  ]);
  messages.pop();
  if (byId("system").value.trim()) messages.unshift({ role: "system", text: byId("system").value, files: [] });

  const detail = byId("detail").value;
  const restMessages = messages.map(({ role, text, files, reasoning }) => {
    const parts = [...files.map((file) => restPart(file, detail)), ...(text ? [{ type: "text", text }] : [])];
    return { role, content: files.length ? parts : text, ...(reasoning && { reasoning }) };
  });
  const grpcMessages = messages.map(({ role, text, files, reasoning }) => {
    const content = [...files.map((file) => grpcPart(file, detail)), ...(text ? [{ text }] : [])];
    return { role, content, reasoning };
  });
  const sampling = readSampling();
  const body = { model: model.id, messages: restMessages, ...sampling };
  const grpcRequest = { messages: grpcMessages, sampling };
  const schema = readSchema();
  if (schema !== undefined) {
    body.response_format = { type: "json_schema", json_schema: { name: "answer", schema } };
    grpcRequest.structured_output = { json_schema: JSON.stringify(schema) };
  }
  return {
    route: "v1/chat/completions",
    body,
    pythonMethod: "chat.completions.create",
    pythonResult: "choices[0].message.content",
    grpcPort: model.grpc_port,
    grpcMethod: "Generate",
    grpcMessages: [grpcRequest],
  };
}
