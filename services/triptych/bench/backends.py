"""Clients for the servers that can be benchmarked: any OpenAI-compatible one, or Triptych's gRPC port."""

import base64
import json
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import grpc
import httpx

from triptych.bench.workloads import ChatRequest, EmbeddingRequest, TranscriptionRequest
from triptych.client import AsyncClient, audio, image, message, video
from triptych.core.http_clients import HttpClients
from triptych.v1.content_pb2 import ChatOptions

_SCRAPE_TIMEOUT_SECONDS = 10
_MAX_ERROR_LENGTH = 300
"""Number of characters kept of a server's error message."""


class BenchmarkError(Exception):
    """A request was rejected or not answered in full, or the benchmark could not start."""


@dataclass
class Response:
    """The measurements taken from one successful response."""

    chunk_times: list[float] = field(default_factory=list)
    """The `perf_counter` time at which each chunk with text arrived. Empty if nothing was streamed."""
    prompt_tokens: int = 0
    output_tokens: int = 0


class Backend(Protocol):
    """A client for one server. Its methods raise `BenchmarkError` when a call fails."""

    async def list_models(self) -> list[str]:
        """Returns the names of the models that the server serves."""

    async def chat(self, model: str, request: ChatRequest) -> Response:
        """Streams a greedy answer of exactly `request.output_len` tokens."""

    async def transcribe(self, model: str, request: TranscriptionRequest, language: str | None) -> Response:
        """Transcribes an audio file. Without a `language`, the server detects it."""

    async def embed(self, model: str, request: EmbeddingRequest) -> Response:
        """Embeds texts or an image."""

    async def scrape(self) -> str:
        """Returns the Prometheus metrics of all the server's stages, or "" if it offers none."""

    async def aclose(self) -> None:
        """Closes the connections."""


class OpenAIBackend:
    """A `Backend` for any server with OpenAI's REST API."""

    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._clients = HttpClients(base_url, api_key)

    async def list_models(self) -> list[str]:
        async with self._request("GET", "/models") as http_response:
            body = json.loads(await http_response.aread())
            return [model["id"] for model in body["data"]]

    async def chat(self, model: str, request: ChatRequest) -> Response:
        body = {
            "model": model,
            "messages": [{"role": "user", "content": _openai_content(request)}],
            "max_tokens": request.output_len,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.num_frames:
            body["media_io_kwargs"] = {"video": {"num_frames": request.num_frames}}
        chunk_times = []
        usage = None
        async with self._request("POST", "/chat/completions", json=body) as http_response:
            async for line in http_response.aiter_lines():
                data = line.removeprefix("data:")
                if not line.startswith("data:") or data.strip() == "[DONE]":
                    continue
                chunk = json.loads(data)
                if "error" in chunk:
                    raise BenchmarkError(str(chunk["error"])[:_MAX_ERROR_LENGTH])
                choices = chunk.get("choices") or ()
                if any(choice["delta"].get("content") for choice in choices):
                    chunk_times.append(time.perf_counter())
                usage = chunk.get("usage") or usage
            if not usage:
                raise BenchmarkError("the stream ended without usage, so its tokens cannot be counted")
            return Response(
                chunk_times, prompt_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"]
            )

    async def transcribe(self, model: str, request: TranscriptionRequest, language: str | None) -> Response:
        form = {"model": model, "temperature": "0"}
        if language:
            form["language"] = language
        files = {"file": ("speech.wav", request.wav, "audio/wav")}
        async with self._request("POST", "/audio/transcriptions", data=form, files=files) as http_response:
            body = json.loads(await http_response.aread())
            if "text" not in body:
                raise BenchmarkError("the reply has no text")
        return Response()

    async def embed(self, model: str, request: EmbeddingRequest) -> Response:
        # OpenAI's own clients ask for base64 too.
        body: dict[str, Any] = {"model": model, "encoding_format": "base64"}
        if request.image:
            body["messages"] = [{"role": "user", "content": [_image_part(request.image, low_detail=False)]}]
        else:
            body["input"] = request.texts
        async with self._request("POST", "/embeddings", json=body) as http_response:
            reply = json.loads(await http_response.aread())
            if len(reply["data"]) != (len(request.texts) or 1):
                raise BenchmarkError("the reply does not have an embedding for each input")
            return Response(prompt_tokens=reply["usage"]["prompt_tokens"])

    async def scrape(self) -> str:
        with suppress(httpx.HTTPError), self._clients.borrow() as client:
            response = await client.get("/metrics", timeout=_SCRAPE_TIMEOUT_SECONDS)
            return response.raise_for_status().text
        return ""

    async def aclose(self) -> None:
        await self._clients.aclose()

    @asynccontextmanager
    async def _request(self, method: str, path: str, **kwargs: Any) -> AsyncIterator[httpx.Response]:
        """Opens a streamed request. HTTP errors, and parsing errors in the block, become `BenchmarkError`."""
        try:
            with self._clients.borrow() as client:
                async with client.stream(method, f"/v1{path}", **kwargs) as http_response:
                    if http_response.status_code != 200:
                        body = await http_response.aread()
                        text = body.decode(errors="replace")[:_MAX_ERROR_LENGTH]
                        raise BenchmarkError(f"{http_response.status_code} {text}")
                    yield http_response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise BenchmarkError(f"{type(error).__name__}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BenchmarkError(f"the reply is not in OpenAI's format: {error!r}") from None


def _openai_content(request: ChatRequest) -> str | list[dict[str, Any]]:
    """Builds the content of the user message: a string, a video and then text, or text and then images."""
    if request.video:
        video_url = {"url": "data:video/mp4;base64," + base64.b64encode(request.video).decode()}
        return [{"type": "video_url", "video_url": video_url}, {"type": "text", "text": request.prompt}]
    if not request.images:
        return request.prompt
    images = [_image_part(jpeg, low_detail=request.low_detail) for jpeg in request.images]
    return [{"type": "text", "text": request.prompt}, *images]


def _image_part(jpeg: bytes, *, low_detail: bool) -> dict[str, Any]:
    image_url = {"url": "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()}
    if low_detail:
        image_url["detail"] = "low"
    return {"type": "image_url", "image_url": image_url}


class GrpcBackend:
    """A `Backend` for Triptych's gRPC API. A port serves one model, so the `model` arguments are unused."""

    def __init__(self, address: str, api_key: str | None) -> None:
        self._client = AsyncClient(address, api_key=api_key)

    async def list_models(self) -> list[str]:
        with _translate_grpc_errors():
            model = await self._client.get_model()
        return [model.name, *model.aliases]

    async def chat(self, model: str, request: ChatRequest) -> Response:
        detail: Literal["auto", "low"] = "low" if request.low_detail else "auto"
        image_parts = [image(jpeg, detail=detail) for jpeg in request.images]
        video_parts = [video(request.video)] if request.video else []
        messages = [message("user", *video_parts, request.prompt, *image_parts)]
        chat = None
        if request.num_frames:
            chat = ChatOptions(media_io_kwargs=json.dumps({"video": {"num_frames": request.num_frames}}))
        chunks = self._client.generate(
            messages, chat=chat, max_tokens=request.output_len, temperature=0, ignore_eos=True
        )
        chunk_times = []
        with _translate_grpc_errors():
            async with aclosing(chunks):
                async for chunk in chunks:
                    if chunk.text:
                        chunk_times.append(time.perf_counter())
        usage = chunk.usage  # The last chunk has the totals.
        return Response(chunk_times, prompt_tokens=usage.prompt_tokens, output_tokens=usage.completion_tokens)

    async def transcribe(self, model: str, request: TranscriptionRequest, language: str | None) -> Response:
        response = Response()
        with _translate_grpc_errors():
            chunks = self._client.transcribe(audio(request.wav), language=language)
            async with aclosing(chunks):
                async for chunk in chunks:
                    response.output_tokens += len(chunk.token_ids)
                    if chunk.text:
                        response.chunk_times.append(time.perf_counter())
        return response

    async def embed(self, model: str, request: EmbeddingRequest) -> Response:
        with _translate_grpc_errors():
            await self._client.embed(request.texts or image(request.image))
        return Response()

    async def scrape(self) -> str:
        return ""

    async def aclose(self) -> None:
        await self._client.close()


@contextmanager
def _translate_grpc_errors() -> Iterator[None]:
    """Turns a gRPC error in the block into a `BenchmarkError`."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise BenchmarkError(f"{error.code().name} {error.details()}") from None
