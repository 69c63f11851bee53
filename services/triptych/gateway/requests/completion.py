"""The body of /v1/completions."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from triptych.core.errors import invalid
from triptych.core.limits import MAX_CHOICES, MAX_JSON_FIELD_LENGTH
from triptych.gateway.requests.generation import Generation
from triptych.gateway.requests.parameters import Int32, Items, Text
from triptych.v1.inference_pb2 import GenerateRequest, RawPrompt

_DEFAULT_MAX_TOKENS = 16
"""As in OpenAI's API and vLLM. A null lifts it."""


def _as_batch(prompt: Any) -> Any:
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    return [prompt] if is_one else prompt


class CompletionRequest(Generation):
    neutral: ClassVar = Generation.neutral | {"suffix": ("",)}

    prompt: Annotated[
        Items[Text | Items[Int32]], BeforeValidator(_as_batch, str | list[str] | list[int] | list[list[int]])
    ]
    max_tokens: Int32 | None = _DEFAULT_MAX_TOKENS
    logprobs: Annotated[Int32 | None, BeforeValidator(lambda count: None if count is False else count)] = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    def to_protos(self) -> list[GenerateRequest]:
        self.refuse_unsupported()
        if self.echo and self.logprobs is not None:
            raise invalid("echo", "it is not supported with logprobs, since a prompt's are not computed")
        if not self.prompt:
            raise invalid("prompt", "there must be at least one")
        if len(self.prompt) > 1 and len(self.prompt) * max(self.n or 1, 1) > MAX_CHOICES:
            raise invalid(
                "prompt", f"the prompts, times n, make more than the limit of {MAX_CHOICES} choices"
            )
        common = self.generate_request(self.logprobs).SerializeToString()
        if len(self.prompt) > 1 and len(common) > MAX_JSON_FIELD_LENGTH:
            raise invalid(
                "prompt", "with several, each takes a copy of the other parameters, which are too large"
            )
        requests = [GenerateRequest.FromString(common) for _ in self.prompt]
        for request, prompt in zip(requests, self.prompt, strict=True):
            request.prompt.CopyFrom(self._raw(prompt))
        return requests

    def _raw(self, prompt: str | list[int]) -> RawPrompt:
        if isinstance(prompt, str):
            return RawPrompt(text=prompt, add_special_tokens=self.add_special_tokens)
        return RawPrompt(token_ids=prompt)
