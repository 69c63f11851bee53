"""One request's embeddings, and how each use puts them into a step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.core.errors import InternalError, invalid
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.decoder.execution.aligner import Aligner
from triptych.decoder.scheduling.plan import Chunk
from triptych.kernels.interface import LayerKVCache
from triptych.kernels.transfer import to_device
from triptych.models.layers.language_model import LanguageModel


def needs_media(model: LanguageModel, prompt: Prompt) -> bool:
    return bool(prompt.spans or prompt.alignment or model.cache_spec.cross_length)


class RequestMedia:
    def __init__(self, model: LanguageModel, prompt: Prompt, aligner: Aligner | None) -> None:
        _check_spans(prompt, model.cache_spec.cross_length)
        self._model, self._prompt, self._aligner = model, prompt, aligner
        self._embeddings: dict[int, Tensor] = {}
        self._heard = 0

    @property
    def is_held(self) -> bool:
        return bool(self._embeddings)

    def supply(self, index: int, embeddings: Tensor) -> None:
        span, dtype = self._prompt.spans[index], self._model.kernels.dtype
        rows = (
            min(len(embeddings), span.num_embeds - self._heard)
            if self._prompt.is_streaming
            else span.num_embeds
        )
        if list(embeddings.shape) != (expected := [rows, self._model.hidden_size]):
            raise InternalError(
                f"media span {index} takes {expected} embeddings, but got {list(embeddings.shape)}"
            )
        if not self._prompt.is_streaming:
            self._embeddings[index] = embeddings.to(dtype)
            return
        if not self._heard:
            self._embeddings[index] = torch.empty(span.num_embeds, self._model.hidden_size, dtype=dtype)
        self._embeddings[index][self._heard : self._heard + rows] = embeddings
        self._heard += rows

    def release(self) -> None:
        """The prompt is computed. Live embeddings stay, since nobody could send them again."""
        if not self._prompt.is_streaming:
            self._embeddings.clear()

    def fill_cross(self, slots: Tensor, caches: Sequence[LayerKVCache]) -> None:
        self._model.fill_cross(encoded := to_device(self._embeddings[0], slots.device), slots, caches)
        if self._aligner:
            self._aligner.begin(self._model.watched_keys(encoded).numpy())

    def place(self, chunk: Chunk, hidden: Tensor) -> None:
        for index, span in enumerate(self._prompt.spans):
            if span.use is SpanUse.ADD:
                hidden += to_device(self._embeddings[index][chunk.start : chunk.end], hidden.device)
            elif span.use is SpanUse.REPLACE and span.start < chunk.end and chunk.start < span.end:
                _replace(span, self._embeddings[index], chunk, hidden)

    def grid_positions(self, chunk: Chunk) -> Tensor:
        """[3, tokens]: time, row and column. After a picture, text goes on from the largest so far."""
        positions = torch.arange(chunk.start, chunk.end)
        grid, saved = positions.repeat(3, 1), 0
        for span in self._prompt.spans:
            if span.grid_width and span.start < chunk.end:
                inside = (span.start <= positions) & (positions < span.end)
                cells = positions[inside] - span.start
                grid[:, inside] = (
                    span.start
                    - saved
                    + torch.stack([0 * cells, cells // span.grid_width, cells % span.grid_width])
                )
                saving = span.length - max(span.grid_width, span.length // span.grid_width)
                grid[:, positions >= span.end] -= saving
                saved += saving
        return grid

    def note_attention(self, rows: slice) -> None:
        """After the pass in which the request had `rows`."""
        if self._aligner:
            self._aligner.add(self._model.watched_queries(rows).numpy())


def _replace(span: MediaSpan, embeddings: Tensor, chunk: Chunk, hidden: Tensor) -> None:
    """Writes the embeddings of that part of the span which the chunk covers."""
    first, last = max(chunk.start, span.start) - span.start, min(chunk.end, span.end) - span.start
    mask = span.is_embed or b"\1" * span.length
    rows = [span.start + offset - chunk.start for offset in range(first, last) if mask[offset]]
    used = mask.count(1, 0, first)
    places = to_device(torch.tensor(rows, dtype=torch.int64), hidden.device)
    hidden[places] = to_device(embeddings[used : used + len(rows)], hidden.device)


def _check_spans(prompt: Prompt, cross_length: int) -> None:
    crossing = [span.num_embeds for span in prompt.spans if span.use is SpanUse.CROSS_ATTEND]
    if crossing != ([cross_length] if cross_length else []):
        raise invalid(
            "spans", f"the model cross-attends to {cross_length} rows, but the spans give {crossing}"
        )
    if (asked := prompt.alignment) and not (
        0 <= asked.start < len(prompt.token_ids) and 0 < asked.num_encoder_tokens <= cross_length
    ):
        raise invalid("alignment", "it must lie within the prompt and the cross-attention table")
    end = 0
    for span in prompt.spans:
        if span.is_embed and (len(span.is_embed) != span.length or max(span.is_embed) > 1):
            raise invalid("spans", "a mask needs a 0 or a 1 for each position")
        if span.grid_width < 0 or span.length % (span.grid_width or 1):
            raise invalid("spans", "a grid must have whole rows")
        if span.use is SpanUse.REPLACE:
            if not end <= span.start < span.end <= len(prompt.token_ids):
                raise invalid("spans", "they must lie within the prompt, in order and apart")
            end = span.end
        elif len(prompt.spans) > 1 or span.start or span.is_embed or span.length < 1:
            raise invalid("spans", "one that is audio must be alone, and begin at 0")
