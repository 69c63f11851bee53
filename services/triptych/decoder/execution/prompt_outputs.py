"""Collects a request's outputs at prompt positions over its chunks: scored, pooled or aligned."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.core.errors import invalid
from triptych.core.sampling import Logprobs, check_token_ids
from triptych.decoder.execution.aligner import align
from triptych.decoder.execution.sampler import MIN_LOGPROB
from triptych.decoder.scheduling.request import EngineRequest, OutputKind
from triptych.kernels.transfer import to_device
from triptych.models.layers.language_model import LanguageModel
from triptych.models.planning.memory_plan import SAMPLER_BATCH_SIZE


class PromptOutputCollector(ABC):
    """Keeps one value for each wanted position, so a chunk that is computed again only overwrites its own."""

    def __init__(self, model: LanguageModel, request: EngineRequest, positions: range) -> None:
        self._model = model
        self._prompt = request.prompt
        self._params = request.sampling_params
        self._positions = positions
        self._values: Tensor | None = None

    def on_encoder_output(self, encoder_output: Tensor) -> None:  # noqa: B027
        """Takes what the collector needs of the encoder output that the request cross-attends to."""

    def collect(self, hidden_states: Tensor, batch_slice: slice, positions: range) -> None:
        """Stores the values at `positions`, whose tokens are `batch_slice` of the step that just ran."""
        values = self._compute(hidden_states, batch_slice, positions)
        if self._values is None:
            self._values = values.new_empty(len(self._positions), *values.shape[1:])
        offset = positions.start - self._positions.start
        self._values[offset : offset + len(positions)] = values

    def result(self) -> Iterable[Any]:
        """Computes the result once all positions are collected. It may be slow, and is safe on any thread."""
        assert self._values is not None
        return self._reduce(self._values)

    @abstractmethod
    def _compute(self, hidden_states: Tensor, batch_slice: slice, positions: range) -> Tensor:
        """Returns a CPU tensor with one row for each position."""

    @abstractmethod
    def _reduce(self, values: Tensor) -> Iterable[Any]:
        """Turns the rows of all positions into the result."""


class _Scorer(PromptOutputCollector):
    """Gives the `Logprobs` of the prompt token that follows each position.

    A row holds its log-probability, its rank, the highest log-probabilities and their token ids, as float32.
    """

    def _compute(self, hidden_states: Tensor, batch_slice: slice, positions: range) -> Tensor:
        next_token_ids = torch.tensor(self._prompt.token_ids[positions.start + 1 : positions.stop + 1])
        next_token_ids = to_device(next_token_ids, hidden_states.device)
        rows = []
        # In parts, since the logits of a whole chunk may not fit the memory.
        for start in range(0, len(positions), SAMPLER_BATCH_SIZE):
            part = slice(start, start + SAMPLER_BATCH_SIZE)
            states = hidden_states[batch_slice][part].clone()
            logits = states.new_empty(len(states), self._model.vocab_size)
            self._model.compute_logits(states, logits)
            logprobs = logits.float().log_softmax(dim=1).clamp_(min=MIN_LOGPROB)
            chosen = logprobs.gather(1, next_token_ids[part, None])
            ranks = (logprobs > chosen).sum(dim=1, keepdim=True, dtype=torch.int32) + 1
            columns = (chosen, ranks, *logprobs.topk(self._params.prompt_logprobs or 0))
            rows.append(torch.cat([column.float() for column in columns], dim=1))
        return torch.cat(rows).cpu()

    def _reduce(self, values: Tensor) -> Iterator[Logprobs]:
        num_top = self._params.prompt_logprobs or 0
        # Row by row, since as Python objects they take ten times the memory.
        for row in values.numpy():
            chosen, rank, *packed_top = row.tolist()
            top_token_ids = list(map(int, packed_top[num_top:]))
            yield Logprobs(chosen, top_token_ids, packed_top[:num_top], rank=int(rank))


class _Pooler(PromptOutputCollector):
    """Gives the mean of the final hidden states, or of a reranker's logits, at the positions.

    Asking for the last position alone is last-token pooling.
    """

    def _compute(self, hidden_states: Tensor, batch_slice: slice, positions: range) -> Tensor:
        model = self._model
        states = hidden_states[batch_slice].clone()
        if self._prompt.pooling and self._prompt.pooling.label_token_ids:
            logits = states.new_empty(len(states), model.vocab_size)
            model.compute_logits(states, logits)
            return logits.float().cpu()[:, list(self._prompt.pooling.label_token_ids)]
        model.apply_final_norm(states, states)
        if not model.classifier:
            return states.float().cpu()
        logits = states.new_empty(len(states), model.classifier.out_features)
        model.kernels.linear(states, model.classifier, logits)
        return logits.float().cpu()

    def _reduce(self, values: Tensor) -> Sequence[float]:
        return values.mean(dim=0).tolist()


class _Aligner(PromptOutputCollector):
    """Gives the encoder position of each token from `Prompt.alignment.start` on."""

    def on_encoder_output(self, encoder_output: Tensor) -> None:
        self._keys = self._model.alignment_keys(encoder_output)

    def _compute(self, hidden_states: Tensor, batch_slice: slice, positions: range) -> Tensor:
        return self._model.alignment_queries(batch_slice).transpose(0, 1)

    def _reduce(self, values: Tensor) -> Sequence[int]:
        alignment = self._prompt.alignment
        assert alignment
        queries = values.transpose(0, 1).contiguous().numpy()
        keys = self._keys[:, : alignment.num_encoder_tokens].numpy()
        return align(queries, keys, alignment.start)


_COLLECTORS: dict[OutputKind, type[PromptOutputCollector]] = {
    OutputKind.SCORE: _Scorer,
    OutputKind.POOL: _Pooler,
    OutputKind.ALIGN: _Aligner,
}


def make_collector(model: LanguageModel, request: EngineRequest) -> PromptOutputCollector | None:
    """Returns the collector for a request's `prompt_output`. Raises InvalidRequest for bad positions."""
    wanted = request.prompt_output
    if not wanted:
        return None
    if request.prompt.pooling:
        check_token_ids("pooling", request.prompt.pooling.label_token_ids, model.vocab_size)
    # The prompt's last token has no next one to score.
    num_positions = len(request.prompt.token_ids) - (wanted.kind is OutputKind.SCORE)
    if not 0 <= wanted.positions.start < wanted.positions.stop <= num_positions:
        raise invalid("prompt_output", f"its positions must lie from 0 to {num_positions - 1}")
    return _COLLECTORS[wanted.kind](model, request, wanted.positions)
