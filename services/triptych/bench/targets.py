"""The servers that can be loaded: any OpenAI-compatible one, or Triptych's gRPC port."""

import base64
import json
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import grpc
import httpx

from triptych.bench.workloads import Question, Recording
from triptych.client import AsyncClient, audio, image, message


class Failure(Exception):
    """The server refused a request, or did not answer it whole."""


@dataclass
class Reply:
    arrivals: list[float] = field(default_factory=list)
    """When each piece of text came, on the `perf_counter` clock. Empty if the reply is not streamed."""
    prompt_tokens: int = 0
    output_tokens: int = 0


class Target(Protocol):
    async def models(self) -> list[str]: ...

    async def ask(self, model: str, question: Question) -> Reply: ...

    async def transcribe(self, model: str, recording: Recording, language: str | None) -> Reply: ...

    async def aclose(self) -> None: ...


class OpenAiTarget:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._http = httpx.AsyncClient(
            base_url=base_url.rstrip("/").removesuffix("/v1") + "/v1",
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=None,
            limits=httpx.Limits(max_connections=None),
        )

    @asynccontextmanager
    async def _call(self, method: str, path: str, **content: Any) -> AsyncIterator[httpx.Response]:
        try:
            async with self._http.stream(method, path, **content) as response:
                if response.status_code != 200:
                    raise Failure(
                        f"{response.status_code} {(await response.aread()).decode(errors='replace')[:300]}"
                    )
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Failure(f"{type(error).__name__}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"the reply is not in OpenAI's format: {error!r}") from None

    async def models(self) -> list[str]:
        async with self._call("GET", "/models") as response:
            return [model["id"] for model in json.loads(await response.aread())["data"]]

    async def ask(self, model: str, question: Question) -> Reply:
        detail = {"detail": "low"} if question.low_detail else {}
        urls = ["data:image/jpeg;base64," + base64.b64encode(each).decode() for each in question.pictures]
        pictures = [{"type": "image_url", "image_url": {"url": url} | detail} for url in urls]
        content = [{"type": "text", "text": question.text}, *pictures] if pictures else question.text
        body = {
            "model": model,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": question.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply, usage = Reply(), None
        async with self._call("POST", "/chat/completions", json=body) as response:
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise Failure(str(chunk["error"])[:300])
                if any(choice["delta"].get("content") for choice in chunk.get("choices") or ()):
                    reply.arrivals.append(time.perf_counter())
                usage = chunk.get("usage") or usage
            if not usage:
                raise Failure("the stream ended without usage, so its tokens cannot be counted")
            reply.prompt_tokens, reply.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        return reply

    async def transcribe(self, model: str, recording: Recording, language: str | None) -> Reply:
        fields = {"model": model, "temperature": "0"} | ({"language": language} if language else {})
        files = {"file": ("speech.wav", recording.wav, "audio/wav")}
        async with self._call("POST", "/audio/transcriptions", data=fields, files=files) as response:
            if "text" not in json.loads(await response.aread()):
                raise Failure("the reply has no text")
        return Reply()

    async def aclose(self) -> None:
        await self._http.aclose()


class GrpcTarget:
    """A port serves one model, so calls need no name."""

    def __init__(self, address: str, api_key: str | None) -> None:
        self._client = AsyncClient(address, api_key=api_key)

    async def models(self) -> list[str]:
        with _as_failure():
            model = await self._client.get_model()
        return [model.name, *model.aliases]

    async def ask(self, model: str, question: Question) -> Reply:
        pictures = [
            image(each, detail="low" if question.low_detail else "auto") for each in question.pictures
        ]
        turns, reply = [message("user", question.text, *pictures)], Reply()
        pieces = self._client.generate(
            turns, max_tokens=question.output_tokens, temperature=0, ignore_eos=True
        )
        with _as_failure():
            async with aclosing(pieces):
                async for piece in pieces:
                    if piece.text:
                        reply.arrivals.append(time.perf_counter())
        reply.prompt_tokens, reply.output_tokens = piece.usage.prompt_tokens, piece.usage.completion_tokens
        return reply

    async def transcribe(self, model: str, recording: Recording, language: str | None) -> Reply:
        reply = Reply()
        with _as_failure():
            async with aclosing(self._client.transcribe(audio(recording.wav), language=language)) as pieces:
                async for piece in pieces:
                    reply.output_tokens += len(piece.token_ids)
                    if piece.text:
                        reply.arrivals.append(time.perf_counter())
        return reply

    async def aclose(self) -> None:
        await self._client.close()


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise Failure(f"{error.code().name} {error.details()}") from None
