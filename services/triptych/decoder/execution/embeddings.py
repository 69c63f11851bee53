"""A request's media embeddings, and how they are merged into the input of a step."""

import torch
from torch import Tensor

from triptych.core.errors import InternalError
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.decoder.scheduling.output import ScheduledRequest
from triptych.kernels.raw import is_finite
from triptych.kernels.transfer import to_device
from triptych.models.layers.language_model import LanguageModel


class MediaEmbeddings:
    """The embeddings of one request's media spans, held on the CPU until its prompt is computed."""

    def __init__(self, model: LanguageModel, prompt: Prompt) -> None:
        self._prompt = prompt
        self._model = model
        self._width = model.spec.media_width
        self._dtype = model.kernels.dtype
        self.by_span: dict[int, Tensor] = {}
        """[num_embeds, media_width] for the index of each span whose embeddings are held."""
        self._num_streamed_tokens = 0

    def add(self, span_index: int, embeddings: Tensor) -> None:
        """Stores a span's embeddings or, for a streaming prompt, the next part of them."""
        num_embeds = self._prompt.spans[span_index].num_embeds
        # The cast comes before the check, since it can overflow.
        embeddings = embeddings.to(self._dtype)
        if not self._prompt.is_streaming:
            self._check(span_index, embeddings, num_embeds)
            self.by_span[span_index] = embeddings
            return
        start = self._num_streamed_tokens
        end = min(start + len(embeddings), num_embeds)
        self._check(span_index, embeddings, end - start)
        if span_index not in self.by_span:
            self.by_span[span_index] = torch.empty(num_embeds, self._width, dtype=self._dtype)
        self.by_span[span_index][start:end] = embeddings
        self._num_streamed_tokens = end

    def release(self) -> None:
        """Drops the embeddings. Streamed ones are kept, since after a preemption nobody could resend them."""
        if not self._prompt.is_streaming:
            self.by_span.clear()

    def merge_into(self, inputs_embeds: Tensor, chunk: ScheduledRequest, batch_start: int) -> None:
        """Puts a chunk's media embeddings into a step's token embeddings, where it is at `batch_start`."""
        device = inputs_embeds.device
        for span_index, span in enumerate(self._prompt.spans):
            if span.use is SpanUse.ADD:
                embeddings = self.by_span[span_index][chunk.start : chunk.end]
                inputs_embeds[batch_start : batch_start + len(embeddings)] += to_device(embeddings, device)
            elif span.use is SpanUse.REPLACE and span.start < chunk.end and chunk.start < span.end:
                token_indices, embeddings = _select_for_chunk(chunk, span, self.by_span[span_index])
                self._model.merge_media_embeddings(
                    inputs_embeds,
                    to_device(batch_start + token_indices, device),
                    to_device(embeddings, device),
                )

    def _check(self, span_index: int, embeddings: Tensor, num_embeds: int) -> None:
        """Raises InternalError unless the embeddings are [num_embeds, media_width] and finite."""
        expected = [num_embeds, self._width]
        if list(embeddings.shape) != expected:
            raise InternalError(
                f"media span {span_index} takes {expected} embeddings, but got {list(embeddings.shape)}"
            )
        if num_embeds and not is_finite(embeddings):
            raise InternalError(f"the embeddings of media span {span_index} are not finite in {self._dtype}")


def _select_for_chunk(chunk: ScheduledRequest, span: MediaSpan, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the indices within a chunk of a span's placeholder tokens, and those tokens' embeddings."""
    is_embed = span.is_embed or b"\1" * span.length
    overlap = range(max(chunk.start, span.start), min(chunk.end, span.end))
    token_indices = [position - chunk.start for position in overlap if is_embed[position - span.start]]
    num_earlier_embeds = is_embed.count(1, 0, overlap.start - span.start)
    chunk_embeddings = embeddings[num_earlier_embeds : num_earlier_embeds + len(token_indices)]
    return torch.tensor(token_indices, dtype=torch.int64), chunk_embeddings
