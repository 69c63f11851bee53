"""How /v1/completions spells a choice."""

from collections import Counter

from triptych.core.limits import MAX_CHOICES
from triptych.gateway.backends import Backend
from triptych.gateway.generation import Json
from triptych.gateway.requests.completion import CompletionRequest
from triptych.gateway.tokenization import DetokenizeRequest, detokenize
from triptych.v1.inference_pb2 import GenerateResponse


class CompletionDialect:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, echoes: list[str]) -> None:
        self._request, self._echoes = request, echoes
        self._characters: Counter[int] = Counter()

    @classmethod
    async def of(cls, backend: Backend, request: CompletionRequest) -> "CompletionDialect":
        echoes = [
            prompt
            if isinstance(prompt, str)
            else await detokenize(backend, DetokenizeRequest(model=request.model, tokens=prompt), "prompt")
            for prompt in (request.prompt[:MAX_CHOICES] if request.echo else ())
        ]
        return cls(request, echoes)

    def whole(self, choice: GenerateResponse) -> Json:
        logprobs = None if self._request.logprobs is None else self._logprobs(choice)
        return {"text": self._echo(choice.index) + choice.text, "logprobs": logprobs}

    def opening(self, index: int) -> Json | None:
        return {"text": self._echo(index), "logprobs": None} if self._echoes else None

    def chunk(self, piece: GenerateResponse) -> Json:
        return {"text": piece.text, "logprobs": self._logprobs(piece) if piece.logprobs else None}

    def _echo(self, index: int) -> str:
        return self._echoes[index // (self._request.n or 1)] if self._echoes else ""

    def _logprobs(self, piece: GenerateResponse) -> Json:
        offsets = []
        for each in piece.logprobs:
            offsets.append(self._characters[piece.index])
            # A character is counted at its first byte.
            self._characters[piece.index] += sum(byte & 0xC0 != 0x80 for byte in each.chosen.utf8)
        return {
            "tokens": [_name(each.chosen.utf8) for each in piece.logprobs],
            "token_logprobs": [each.chosen.logprob for each in piece.logprobs],
            "top_logprobs": [
                {_name(token.utf8): token.logprob for token in (*each.top, each.chosen)}
                for each in piece.logprobs
            ],
            "text_offset": offsets,
        }


def _name(utf8: bytes) -> str:
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)
