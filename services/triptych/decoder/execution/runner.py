"""Runs a step's chunks through the model as one packed batch."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from triptych.core.errors import InternalError, RequestError, invalid
from triptych.core.prompt import Prompt
from triptych.core.sampling import Logprobs, SamplingParams, check_token_ids
from triptych.decoder.execution.aligner import Aligner
from triptych.decoder.execution.batch import Batch
from triptych.decoder.execution.grammar import Grammar
from triptych.decoder.execution.group import Group
from triptych.decoder.execution.media import RequestMedia, needs_media
from triptych.decoder.execution.sampler import Logits, Sampler
from triptych.decoder.scheduling.plan import Chunk
from triptych.decoder.scheduling.scheduler import Capacity
from triptych.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

CAPTURED_SHAPES = 64
"""Passes kept for replay, by their numbers of rows and of sampling rows."""


@dataclass(frozen=True)
class Order:
    """A request, with the helpers that are made for it off the engine's thread."""

    prompt: Prompt
    sampling: SamplingParams
    grammar: Grammar | None = None
    aligner: Aligner | None = None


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
    sampler: Sampler
    media: RequestMedia | None


@dataclass(frozen=True)
class _Pass:
    tokens: Tensor
    positions: Tensor
    hidden: Tensor
    logits: Tensor
    replay: Callable[[], None]


class ModelRunner:
    def __init__(self, model: LanguageModel, capacity: Capacity, group: Group | None = None) -> None:
        self._group = group
        self._model, kernels = model, model.kernels
        self._caches = kernels.allocate_cache(model.cache_spec, capacity.blocks)
        self._batch = Batch(capacity, model)
        self._hidden = kernels.allocate_rows(capacity.step_tokens, model.hidden_size)
        self._last_hidden = kernels.allocate_rows(capacity.step_requests, model.hidden_size)
        self._logits = kernels.allocate_rows(capacity.step_requests, model.vocab_size)
        self._inputs: dict[int, _Inputs] = {}
        self._passes = functools.lru_cache(CAPTURED_SHAPES)(self._capture)

    def add(self, request_id: int, order: Order) -> None:
        """Refuses whatever would fail inside a batch."""
        prompt = order.prompt
        if not prompt.token_ids:
            raise invalid("prompt", "it has no tokens")
        check_token_ids("prompt", prompt.token_ids + prompt.resumed, self._model.vocab_size)
        order.sampling.validate(self._model.vocab_size)
        media = RequestMedia(self._model, prompt, order.aligner) if needs_media(self._model, prompt) else None
        if len(prompt.resumed) >= order.sampling.max_tokens:
            raise invalid("resumed", "the output is complete already")
        sampler = Sampler(order.sampling, prompt.token_ids, order.grammar)
        for token in prompt.resumed:
            sampler.observe(token)
        self._inputs[request_id] = _Inputs(sampler, media)

    def supply(self, request_id: int, span: int, embeddings: Tensor) -> None:
        media = self._inputs[request_id].media
        assert media
        media.supply(span, embeddings)

    def remove(self, request_id: int) -> None:
        self._inputs.pop(request_id, None)

    def execute(self, chunks: list[Chunk]) -> StepOutput:
        """Running the same chunks again does no harm, if this raises."""
        step = self._passes(*self._batch.load(chunks))
        self._model.embed(step.tokens, step.positions, step.hidden)
        row, placed = 0, []
        for chunk in chunks:
            if (media := self._inputs[chunk.request_id].media) and media.is_held:
                rows = slice(row, row + len(chunk.tokens))
                if chunk.fills_cross:
                    media.fill_cross(self._batch.cross_slots(chunk.cross_blocks), self._caches)
                media.place(chunk, step.hidden[rows])
                placed.append((media, rows))
            row += len(chunk.tokens)
        if self._model.picture_rotary:
            self._model.picture_rotary.set(
                torch.cat([self._grid_positions(chunk) for chunk in chunks], dim=1)
            )
        if self._group:
            self._group.run(chunks, step_inputs(self._model, step.hidden), step.replay)
        else:
            step.replay()
        for media, rows in placed:
            media.note_attention(rows)

        output = StepOutput()
        sampling = [chunk for chunk in chunks if chunk.samples]
        for chunk, logits in zip(sampling, step.logits.float().numpy(), strict=True):
            self._sample(chunk.request_id, logits, output)
        return output

    def _grid_positions(self, chunk: Chunk) -> Tensor:
        media = self._inputs[chunk.request_id].media
        return media.grid_positions(chunk) if media else torch.arange(chunk.start, chunk.end).expand(3, -1)

    def _sample(self, request_id: int, logits: Logits, output: StepOutput) -> None:
        """Never raises: a sampler that has moved on cannot be run again."""
        inputs = self._inputs[request_id]
        if inputs.media:
            inputs.media.release()
        try:
            output.tokens[request_id], logprobs = inputs.sampler.next_token(logits)
            if logprobs:
                output.logprobs[request_id] = logprobs
        except RequestError as error:
            output.failures[request_id] = error
        except Exception as error:
            logger.exception("a request failed in the sampler")
            output.failures[request_id] = InternalError(f"sampling failed on this request: {error!r}")

    def _capture(self, rows: int, sampled: int) -> _Pass:
        hidden, last, logits = self._hidden[:rows], self._last_hidden[:sampled], self._logits[:sampled]
        place, sampled_rows = self._batch.placement(rows), self._batch.sampled_rows(sampled)

        def launch() -> None:
            self._model.stack.run(hidden, place, self._caches)
            if sampled:
                self._model.kernels.select_rows(hidden, sampled_rows, last)
                self._model.project(last, logits)

        return _Pass(
            self._batch.tokens(rows),
            self._batch.positions(rows),
            hidden,
            logits,
            self._model.kernels.capture(launch),
        )


def step_inputs(model: LanguageModel, hidden: Tensor) -> list[Tensor]:
    """What a pass reads beside the batch, and only the first rank can make."""
    return [hidden, *([model.picture_rotary.rows[: len(hidden)]] if model.picture_rotary else [])]
