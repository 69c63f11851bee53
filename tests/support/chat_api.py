"""Helpers that build requests for OpenAI's chat completions API and read its streams."""

import base64
import contextlib
import http.client
import json


def image_part(data, detail="low"):
    """Returns a content part that carries an image file's bytes as a data URL."""
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def audio_part(data):
    """Returns a content part that carries an audio file's bytes as OpenAI's clients send them."""
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def video_part(data):
    url = "data:video/mp4;base64," + base64.b64encode(data).decode()
    return {"type": "video_url", "video_url": {"url": url}, "uuid": "ignored"}


def file_part(data, **fields):
    file_data = "data:application/pdf;base64," + base64.b64encode(data).decode()
    return {"type": "file", "file": {"file_data": file_data, "detail": "low", **fields}}


def user(*parts):
    """Returns a user message. Each part is a string or a content part."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def greedy_request(**overrides):
    """Returns the arguments of a short greedy chat completion for the model named `model`."""
    return {"model": "model", "messages": [user("Hello")], "temperature": 0, "max_tokens": 12} | overrides


def chat(server, **overrides):
    """Sends `greedy_request` through the official client, and returns the completion or the stream."""
    return server.openai.chat.completions.create(**greedy_request(**overrides))


def chat_text(server, **overrides):
    """Sends `greedy_request`, and returns the text of the first choice."""
    return chat(server, **overrides).choices[0].message.content


def chat_streamed(server, **overrides):
    """Streams `greedy_request`, and returns the completion that the client's own helper assembles."""
    with server.openai.chat.completions.stream(**greedy_request(**overrides)) as stream:
        return stream.until_done().current_completion_snapshot


@contextlib.contextmanager
def unread_request(server, **overrides):
    """Sends `greedy_request`, never reads the response, and disconnects when the block ends."""
    body = json.dumps(greedy_request(**overrides))
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        yield


def join_deltas(chunks):
    """Returns the text of a stream that has one choice."""
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def join_deltas_by_choice(chunks, interrupt=None):
    """Returns the text of each choice of a stream, by index. `interrupt` is called after the ninth chunk."""
    texts = {}
    for chunk_index, chunk in enumerate(chunks):
        [choice] = chunk.choices
        texts[choice.index] = texts.get(choice.index, "") + (choice.delta.content or "")
        if interrupt and chunk_index == 8:
            interrupt()
    return texts
