"""Runs a step's chunks through the model as one packed batch."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from triptych.core.errors import InternalError, RequestError, invalid
from triptych.core.prompt import Prompt
from triptych.core.sampling import Logprobs, SamplingParams, check_token_ids
from triptych.decoder.execution.aligner import Aligner
from triptych.decoder.execution.device_sampler import sample_on_device
from triptych.decoder.execution.group import Group
from triptych.decoder.execution.media import RequestMedia, needs_media
from triptych.decoder.execution.passes import Passes
from triptych.decoder.execution.sampler import Sampler, sample_on_host
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.plan import Chunk
from triptych.models.layers.language_model import LanguageModel

if TYPE_CHECKING:
    from triptych.decoder.execution.grammar import Grammar

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """A request, with the helpers that are made for it off the engine's thread."""

    prompt: Prompt
    sampling: SamplingParams
    grammar: "Grammar | None" = None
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


class ModelRunner:
    def __init__(self, model: LanguageModel, capacity: Capacity, group: Group | None = None) -> None:
        self._model, self._group = model, group
        if group:
            group.tell(capacity)
        self._passes = Passes(model, capacity)
        self._inputs: dict[int, _Inputs] = {}

    def add(self, request_id: int, order: Order) -> None:
        """Refuses whatever would fail inside a batch."""
        prompt = order.prompt
        if not prompt.token_ids:
            raise invalid("prompt", "it has no tokens")
        check_token_ids("prompt", prompt.token_ids + prompt.resumed_token_ids, self._model.vocab_size)
        order.sampling.validate(self._model.vocab_size)
        media = RequestMedia(self._model, prompt, order.aligner) if needs_media(self._model, prompt) else None
        if len(prompt.resumed_token_ids) >= order.sampling.max_tokens:
            raise invalid("resumed", "the output is complete already")
        sampler = Sampler(order.sampling, prompt.token_ids, order.grammar)
        for token in prompt.resumed_token_ids:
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
        step = self._passes.load(chunks)
        self._model.embed(step.tokens, step.positions, step.hidden)
        row, placed = 0, []
        for chunk in chunks:
            if (media := self._inputs[chunk.request_id].media) and media.is_held:
                rows = slice(row, row + len(chunk.tokens))
                if chunk.fills_cross:
                    media.fill_cross(self._passes.batch.cross_slots(chunk.cross_blocks), self._passes.caches)
                media.place(chunk, step.hidden[rows])
                placed.append((media, rows))
            row += len(chunk.tokens)
        if self._model.picture_rotary:
            self._model.picture_rotary.set(
                torch.cat([self._grid_positions(chunk) for chunk in chunks], dim=1)
            )
        if self._group:
            self._group.run(chunks, step.inputs, step.replay)
        else:
            step.replay()
        for media, rows in placed:
            media.note_attention(rows)
        sampling = [chunk.request_id for chunk in chunks if chunk.samples]
        return self._sample(sampling, step.logits[: len(sampling)]) if sampling else StepOutput()

    def _grid_positions(self, chunk: Chunk) -> Tensor:
        media = self._inputs[chunk.request_id].media
        return media.grid_positions(chunk) if media else torch.arange(chunk.start, chunk.end).expand(3, -1)

    def _sample(self, request_ids: list[int], logits: Tensor) -> StepOutput:
        output, samplers = StepOutput(), [self._inputs[each].sampler for each in request_ids]
        if logits.device.type == "cpu":
            samples = sample_on_host(samplers, logits.float().numpy())
        else:
            samples = sample_on_device(samplers, logits)
        for request_id, sample in zip(request_ids, samples, strict=True):
            if media := self._inputs[request_id].media:
                media.release()
            if isinstance(sample, RequestError):
                output.failures[request_id] = sample
            elif isinstance(sample, Exception):
                logger.error("a request failed in the sampler", exc_info=sample)
                output.failures[request_id] = InternalError(f"sampling failed on this request: {sample!r}")
            else:
                output.tokens[request_id], logprobs = sample
                if logprobs:
                    output.logprobs[request_id] = logprobs
        return output
