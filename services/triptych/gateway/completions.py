"""POST /v1/completions: the request body, its translation to `GenerateRequest`s, and a choice's JSON."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator

from triptych.core.errors import invalid
from triptych.core.limits import MAX_CHOICES, MAX_JSON_FIELD_LENGTH
from triptych.core.sampling import check_sampling_entries
from triptych.gateway.choices import create_response
from triptych.gateway.exchange import current_exchange
from triptych.gateway.generation import Generation
from triptych.gateway.generation_params import GenerationParams, MaxTokens
from triptych.gateway.json_body import BoundedJsonRoute, run_by_size
from triptych.gateway.prompt_logprobs import format_prompt_logprobs
from triptych.gateway.protocol import (
    FailFastList,
    Int32,
    JsonObject,
    Text,
    at_most,
)
from triptych.gateway.remote_models import RemoteModel, get_remote_models
from triptych.gateway.tokenization import DetokenizeRequest, detokenize
from triptych.v1.inference_pb2 import GenerateRequest, GenerateResponse, RawPrompt, TokenLogprobs

router = APIRouter(route_class=BoundedJsonRoute)

_DEFAULT_MAX_TOKENS = 16
"""The default of `max_tokens`, as in OpenAI's API and vLLM. An explicit null lifts the limit."""


def _wrap_single_prompt(prompt: Any) -> Any:
    """Converts one prompt, a string or a list of token ids, to a list of prompts."""
    is_token_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    return [prompt] if is_token_ids or isinstance(prompt, str) else prompt


def _false_to_none(value: Any) -> Any:
    """Reads `logprobs: false` as unset. As the count 0 it would ask for log-probabilities."""
    return None if value is False else value


class CompletionRequest(GenerationParams):
    """The body of /v1/completions: OpenAI's completion request, with vLLM's extra parameters."""

    noop_values: ClassVar = GenerationParams.noop_values | {"suffix": ("",)}

    prompt: Annotated[
        FailFastList[Text | FailFastList[Int32]],
        at_most(MAX_CHOICES),
        BeforeValidator(
            _wrap_single_prompt, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
        ),
    ]
    max_tokens: MaxTokens | None = _DEFAULT_MAX_TOKENS
    logprobs: Annotated[Int32 | None, BeforeValidator(_false_to_none)] = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    def to_protos(self) -> list[GenerateRequest]:
        """Builds one gRPC request for each prompt, or raises `InvalidRequest`."""
        self.refuse_unsupported()
        if self.echo and self.truncate_prompt_tokens is not None:
            raise invalid("echo", "it cannot be combined with truncate_prompt_tokens")
        if not self.prompt:
            raise invalid("prompt", "there must be at least one")
        is_batch = len(self.prompt) > 1
        if is_batch and len(self.prompt) * max(self.n or 1, 1) > MAX_CHOICES:
            raise invalid(
                "prompt", f"the prompts, times n, make more than the limit of {MAX_CHOICES} choices"
            )
        sampling = self.to_sampling_params(
            logprobs=self.logprobs, prompt_logprobs=self._num_prompt_logprobs()
        )
        if is_batch:
            check_sampling_entries(sampling, num_choices=len(self.prompt) * (self.n or 1))
        without_prompt = GenerateRequest(
            model=self.model or "",
            sampling=sampling,
            structured_output=self.to_structured_output(),
            cache_salt=self.cache_salt or "",
        )
        if is_batch and without_prompt.ByteSize() > MAX_JSON_FIELD_LENGTH:
            raise invalid(
                "prompt", "with several, each takes a copy of the other parameters, which are too large"
            )
        requests = []
        for prompt in self.prompt:
            request = GenerateRequest(prompt=self._to_raw_prompt(prompt))
            request.MergeFrom(without_prompt)
            requests.append(request)
        return requests

    def _num_prompt_logprobs(self) -> int | None:
        """Returns how many of the likeliest tokens to fetch for each prompt token, if it is scored at all."""
        counts = [] if self.prompt_logprobs is None else [self.prompt_logprobs]
        # Only a request that scores its prompt may generate nothing.
        if self.echo and (self.logprobs is not None or self.token_limit == 0):
            counts.append(self.logprobs or 0)
        # A negative count is passed on, to be refused.
        return max(counts, key=lambda count: (count < 0, count), default=None)

    def _to_raw_prompt(self, prompt: str | list[int]) -> RawPrompt:
        if isinstance(prompt, str):
            return RawPrompt(text=prompt, add_special_tokens=self.add_special_tokens)
        return RawPrompt(token_ids=prompt)


class _TextOffsets:
    """Gives each token of a choice, in order, the number of characters before it in the choice's text."""

    def __init__(self, echo_text: str) -> None:
        self._echo_text = echo_text
        self._unread_echo: memoryview | None = None
        self._prompt_offset = 0
        self._output_offset = len(echo_text)

    def of_prompt_token(self, utf8: bytes) -> int:
        """A token that the tokenizer has added, such as BOS or a leading space, takes no characters."""
        if self._unread_echo is None:
            self._unread_echo = memoryview(self._echo_text.encode())
        offset = self._prompt_offset
        for spelling in (utf8, utf8.removeprefix(b" ")):
            if self._unread_echo[: len(spelling)] == spelling:
                self._unread_echo = self._unread_echo[len(spelling) :]
                self._prompt_offset += _count_characters(spelling)
                break
        return offset

    def of_output_token(self, utf8: bytes) -> int:
        offset = self._output_offset
        self._output_offset += _count_characters(utf8)
        return offset


class CompletionFormatter:
    """The `ChoiceFormatter` of /v1/completions: a choice is a `text`, whole or streamed."""

    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, echo_texts: list[str]) -> None:
        """`echo_texts` has the text of each prompt if the request sets `echo`, and is empty otherwise."""
        self._num_logprobs = request.logprobs
        self._num_prompt_logprobs = request.prompt_logprobs
        self._choices_per_prompt = request.n or 1
        self._echo_texts = echo_texts
        self._text_offsets: dict[int, _TextOffsets] = {}
        """By choice index."""

    def format_prompt(self, first_choice: GenerateResponse) -> JsonObject:
        return {}

    def format_choice(self, choice: GenerateResponse) -> JsonObject:
        fields = {
            "text": self._echo_text(choice.index) + choice.text,
            "logprobs": self._format_logprobs(choice),
        }
        if self._num_prompt_logprobs is None:
            return fields
        return fields | {"prompt_logprobs": format_prompt_logprobs(choice, self._num_prompt_logprobs)}

    def format_first_delta(self, index: int) -> JsonObject | None:
        return {"text": self._echo_text(index), "logprobs": None} if self._echo_texts else None

    def format_delta(self, delta: GenerateResponse) -> JsonObject:
        has_logprobs = delta.logprobs or delta.prompt_logprobs
        return {"text": delta.text, "logprobs": self._format_logprobs(delta) if has_logprobs else None}

    def _echo_text(self, index: int) -> str:
        return self._echo_texts[index // self._choices_per_prompt] if self._echo_texts else ""

    def _format_logprobs(self, response: GenerateResponse) -> JsonObject | None:
        """Formats log-probabilities as parallel lists, an echoed prompt's first."""
        if self._num_logprobs is None:
            return None
        offsets = self._text_offsets.setdefault(response.index, _TextOffsets(self._echo_text(response.index)))
        echoed = response.prompt_logprobs if self._echo_texts else ()

        def scored() -> Iterator[TokenLogprobs | None]:
            # Only the prompt's first token has no rank.
            yield from (position if position.chosen.rank else None for position in echoed)
            yield from response.logprobs

        return {
            "tokens": (_token_text(each.chosen.utf8) for each in itertools.chain(echoed, response.logprobs)),
            "token_logprobs": (each.chosen.logprob if each else None for each in scored()),
            "top_logprobs": (self._format_top_logprobs(each) if each else None for each in scored()),
            "text_offset": itertools.chain(
                (offsets.of_prompt_token(each.chosen.utf8) for each in echoed),
                (offsets.of_output_token(each.chosen.utf8) for each in response.logprobs),
            ),
        }

    def _format_top_logprobs(self, logprobs: TokenLogprobs) -> JsonObject:
        tokens = (*logprobs.top[: self._num_logprobs], logprobs.chosen)
        return {_token_text(token.utf8): token.logprob for token in tokens}


def _count_characters(utf8: bytes) -> int:
    """Counts the characters that start in `utf8`, so one that spans two tokens counts for the first."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def _token_text(utf8: bytes) -> str:
    """Decodes a token. One that is not whole characters gets OpenAI's escaped form, `bytes:\\xe2\\x80`."""
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)


async def _prompt_texts(model: RemoteModel, request: CompletionRequest) -> list[str]:
    """Returns the text of each prompt, detokenizing those that were sent as token ids."""
    texts = []
    for prompt in request.prompt:
        if isinstance(prompt, str):
            texts.append(prompt)
        else:
            detokenize_request = DetokenizeRequest(model=request.model, tokens=prompt)
            texts.append(await detokenize(model, detokenize_request, param="prompt"))
    return texts


@router.post("/v1/completions")
async def create_completion(request: CompletionRequest, raw_request: Request) -> Response:
    """Continues one or more prompts, given as text or token ids, with no chat template."""
    model = get_remote_models(raw_request).find(request.model)
    generate_requests = await run_by_size(request.to_protos)
    num_prompts = len(generate_requests)
    limit = model.max_concurrent_requests
    if num_prompts > 1 and num_prompts * (request.n or 1) > limit:
        raise invalid("prompt", f"each choice is a request, and --max-concurrent-requests allows {limit}")
    current_exchange().makes_several_calls = bool(request.echo)
    echo_texts = await _prompt_texts(model, request) if request.echo else []
    request.prompt.clear()
    generation = Generation(model, generate_requests, request.param_names())
    return await create_response(generation, request, CompletionFormatter(request, echo_texts))
