"""Runs a step's chunks through the model as one packed batch."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from triptych.core.errors import InternalError, RequestError, invalid
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import Logprobs, SamplingParams, check_token_ids
from triptych.decoder.execution.batch import Batch
from triptych.decoder.execution.grammar import Grammar
from triptych.decoder.execution.sampler import Logits, Sampler
from triptych.decoder.scheduling.plan import Chunk
from triptych.decoder.scheduling.scheduler import Capacity
from triptych.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

CAPTURED_SHAPES = 64
"""Passes kept for replay, by their numbers of rows and of sampling rows."""


@dataclass
class StepOutput:
    """By request id."""

    tokens: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    failures: dict[int, RequestError] = field(default_factory=dict)

    def __or__(self, other: "StepOutput") -> "StepOutput":
        return StepOutput(**{name: values | getattr(other, name) for name, values in vars(self).items()})


@dataclass
class _Inputs:
    prompt: Prompt
    sampler: Sampler
    embeddings: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Pass:
    tokens: Tensor
    positions: Tensor
    hidden: Tensor
    logits: Tensor
    replay: Callable[[], None]


class ModelRunner:
    def __init__(self, model: LanguageModel, capacity: Capacity) -> None:
        self._model, kernels = model, model.kernels
        self._caches = kernels.allocate_cache(model.cache_spec, capacity.blocks)
        self._batch = Batch(capacity, model.cache_spec.cross_length)
        self._hidden = kernels.allocate_rows(capacity.step_tokens, model.hidden_size)
        self._last_hidden = kernels.allocate_rows(capacity.step_requests, model.hidden_size)
        self._logits = kernels.allocate_rows(capacity.step_requests, model.vocab_size)
        self._inputs: dict[int, _Inputs] = {}
        self._passes = functools.lru_cache(CAPTURED_SHAPES)(self._capture)

    def add(self, request_id: int, prompt: Prompt, sampling: SamplingParams, grammar: Grammar | None) -> None:
        """Refuses whatever would fail inside a batch."""
        if not prompt.token_ids:
            raise invalid("prompt", "it has no tokens")
        check_token_ids("prompt", prompt.token_ids, self._model.vocab_size)
        _check_spans(prompt, self._model.cache_spec.cross_length)
        sampling.validate(self._model.vocab_size)
        self._inputs[request_id] = _Inputs(prompt, Sampler(sampling, prompt.token_ids, grammar))

    def supply(self, request_id: int, span: int, embeddings: Tensor) -> None:
        inputs = self._inputs[request_id]
        expected = [inputs.prompt.spans[span].rows, self._model.hidden_size]
        if list(embeddings.shape) != expected:
            raise InternalError(
                f"media span {span} takes {expected} embeddings, but got {list(embeddings.shape)}"
            )
        inputs.embeddings[span] = embeddings.to(self._model.kernels.dtype)

    def remove(self, request_id: int) -> None:
        self._inputs.pop(request_id, None)

    def execute(self, chunks: list[Chunk]) -> StepOutput:
        """Running the same chunks again does no harm, if this raises."""
        step = self._passes(*self._batch.load(chunks))
        self._model.embed(step.tokens, step.positions, step.hidden)
        row = 0
        for chunk in chunks:
            if self._inputs[chunk.request_id].embeddings:
                self._place_media(chunk, step.hidden[row:])
            row += len(chunk.tokens)
        step.replay()

        output = StepOutput()
        sampling = [chunk for chunk in chunks if chunk.samples]
        for chunk, logits in zip(sampling, step.logits.float().numpy(), strict=True):
            self._sample(chunk.request_id, logits, output)
        return output

    def _sample(self, request_id: int, logits: Logits, output: StepOutput) -> None:
        """Never raises: a sampler that has moved on cannot be run again."""
        inputs = self._inputs[request_id]
        inputs.embeddings.clear()
        try:
            output.tokens[request_id], logprobs = inputs.sampler.next_token(logits)
            if logprobs:
                output.logprobs[request_id] = logprobs
        except RequestError as error:
            output.failures[request_id] = error
        except Exception as error:
            logger.exception("a request failed in the sampler")
            output.failures[request_id] = InternalError(f"sampling failed on this request: {error!r}")

    def _place_media(self, chunk: Chunk, hidden: Tensor) -> None:
        inputs = self._inputs[chunk.request_id]
        for index, span in enumerate(inputs.prompt.spans):
            if span.use is SpanUse.CROSS_ATTEND:
                if chunk.fills_cross:
                    slots = self._batch.cross_slots(chunk.cross_blocks)
                    self._model.fill_cross(inputs.embeddings[index], slots, self._caches)
            elif span.start < chunk.end and chunk.start < span.end:
                _replace(span, inputs.embeddings[index], chunk, hidden)

    def _capture(self, rows: int, sampled: int) -> _Pass:
        hidden, last, logits = self._hidden[:rows], self._last_hidden[:sampled], self._logits[:sampled]
        place, sampled_rows = self._batch.placement(rows), self._batch.sampled_rows(sampled)

        def launch() -> None:
            self._model.stack.run(hidden, place, self._caches)
            if sampled:
                self._model.kernels.select_rows(hidden, sampled_rows, last)
                self._model.project(last, logits)

        return _Pass(
            self._batch.tokens(rows), place.positions, hidden, logits, self._model.kernels.capture(launch)
        )


def _replace(span: MediaSpan, embeddings: Tensor, chunk: Chunk, hidden: Tensor) -> None:
    """Writes the embeddings of that part of the span which the chunk covers."""
    first, last = max(chunk.start, span.start) - span.start, min(chunk.end, span.end) - span.start
    mask = span.mask or b"\1" * span.length
    rows = [span.start + offset - chunk.start for offset in range(first, last) if mask[offset]]
    used = mask.count(1, 0, first)
    hidden[torch.tensor(rows, dtype=torch.int64)] = embeddings[used : used + len(rows)]


def _check_spans(prompt: Prompt, cross_length: int) -> None:
    crossing = [span.rows for span in prompt.spans if span.use is SpanUse.CROSS_ATTEND]
    if crossing != ([cross_length] if cross_length else []):
        raise invalid(
            "spans", f"the model cross-attends to {cross_length} rows, but the spans give {crossing}"
        )
    end = 0
    for span in prompt.spans:
        if span.mask and (len(span.mask) != span.length or max(span.mask) > 1):
            raise invalid("spans", "a mask needs a 0 or a 1 for each position")
        if span.use is SpanUse.REPLACE:
            if not end <= span.start < span.end <= len(prompt.token_ids):
                raise invalid("spans", "they must lie within the prompt, in order and apart")
            end = span.end
