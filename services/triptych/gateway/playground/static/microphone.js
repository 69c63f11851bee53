// Streams the microphone to /v1/realtime, and keeps what was said as a WAV file.

import { ApiError, apiKey, urlOf } from "./api.js";

const MAX_SECONDS = 30 * 60;

function wavFile(chunks, sampleRate) {
  const numBytes = chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
  // The 16-bit fields are paired: PCM and one channel, then two bytes a frame and 16 bits.
  const format = Uint32Array.of(16, 0x10001, sampleRate, 2 * sampleRate, 0x100002);
  const header = ["RIFF", Uint32Array.of(36 + numBytes), "WAVEfmt ", format, "data", Uint32Array.of(numBytes)];
  return new File([...header, ...chunks], "microphone.wav", { type: "audio/wav" });
}

function openSocket() {
  const url = urlOf("v1/realtime");
  url.protocol = url.protocol.replace("http", "ws");
  const keyProtocols = apiKey() ? [`openai-insecure-api-key.${apiKey()}`] : [];
  return new WebSocket(url, ["realtime", ...keyProtocols]);
}

/**
 * Records until `signal` aborts, the session fails or 30 minutes pass, and calls `onText` with the transcript
 * so far. Resolves to {file, error}, so that a failure loses nothing of what was said.
 */
export async function record(transcription, onText, signal) {
  if (!navigator.mediaDevices) throw new Error("browsers offer the microphone only on localhost or over HTTPS");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const context = new AudioContext();
  const chunks = [];
  const texts = new Map();
  let socket;
  try {
    await context.audioWorklet.addModule(urlOf("playground/capture.js"));
    const capture = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });
    socket = openSocket();
    const send = (event) => socket.send(JSON.stringify(event));
    const error = await new Promise((finish) => {
      if (signal.aborted) finish();
      signal.onabort = () => finish();
      socket.onclose = () => finish(new ApiError(0, "the live session ended"));
      socket.onopen = () => {
        const format = { type: "audio/pcm", rate: context.sampleRate };
        send({ type: "session.update", session: { type: "transcription", audio: { input: { format, transcription } } } });
        context.createMediaStreamSource(stream).connect(capture);
      };
      socket.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        if (event.type === "error") finish(new ApiError(400, event.error.message));
        if (!event.type.includes("input_audio_transcription")) return;
        texts.set(event.item_id, event.transcript ?? (texts.get(event.item_id) ?? "") + (event.delta ?? ""));
        onText([...texts.values()].join(" "));
      };
      capture.port.onmessage = ({ data: samples }) => {
        chunks.push(samples);
        const bytes = Array.from(new Uint8Array(samples.buffer), (byte) => String.fromCharCode(byte));
        send({ type: "input_audio_buffer.append", audio: btoa(bytes.join("")) });
        if (context.currentTime > MAX_SECONDS) finish();
      };
    });
    capture.port.onmessage = null;
    return { file: chunks.length ? wavFile(chunks, context.sampleRate) : undefined, error };
  } finally {
    socket?.close();
    stream.getTracks().forEach((track) => track.stop());
    context.close();
  }
}
