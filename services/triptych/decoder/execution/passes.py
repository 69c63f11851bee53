"""A rank's cache and buffers, and the passes over them that it keeps for replay."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from triptych.decoder.execution.batch import Batch
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.plan import Chunk
from triptych.models.layers.language_model import LanguageModel

_CAPTURED_SHAPES = 64


@dataclass(frozen=True)
class Pass:
    """Its rows may go on past those of the step."""

    tokens: Tensor
    positions: Tensor
    hidden: Tensor
    logits: Tensor
    inputs: list[Tensor]
    """What it reads beside the batch, and only the first rank can make."""
    replay: Callable[[], None]


class Passes:
    def __init__(self, model: LanguageModel, capacity: Capacity) -> None:
        self._model, kernels = model, model.kernels
        self.caches = kernels.allocate_kv_cache(model.cache_spec, capacity.blocks)
        self.batch = Batch(capacity, model)
        self._hidden = kernels.allocate_activations(capacity.step_tokens, model.hidden_size)
        sampled = capacity.step_requests if model.has_ends else 0
        self._last_hidden = kernels.allocate_activations(sampled, model.hidden_size)
        self._logits = kernels.allocate_activations(sampled, model.vocab_size)
        self._by_shape = functools.lru_cache(_CAPTURED_SHAPES)(self._capture)
        self._graphs: dict[int, Pass] = {}
        # The largest first, so that the others fit into its scratch memory.
        for rows in sorted(
            {min(each, capacity.step_requests) for each in kernels.graph_batch_sizes}, reverse=True
        ):
            self.batch.send(0, rows)
            self._graphs[rows] = self._capture(rows, rows, as_graph=True)

    def load(self, chunks: list[Chunk]) -> Pass:
        rows, sampled = self.batch.load(chunks)
        padded = min((each for each in self._graphs if each >= rows), default=0) if rows == sampled else 0
        self.batch.send(rows, padded or rows)
        return self._graphs[padded] if padded else self._by_shape(rows, sampled)

    def _capture(self, rows: int, sampled: int, as_graph: bool = False) -> Pass:
        model, batch = self._model, self.batch
        hidden, last, logits = self._hidden[:rows], self._last_hidden[:sampled], self._logits[:sampled]
        place, sampled_rows = batch.placement(rows, one_each=rows == sampled), batch.sampled_rows(sampled)

        def launch() -> None:
            model.stack.run(hidden, place, self.caches)
            if len(logits):
                model.kernels.index_select(hidden, sampled_rows, last)
                model.project(last, logits)

        inputs = [hidden, *([model.picture_rotary.rows[:rows]] if model.picture_rotary else [])]
        replay = model.kernels.capture(launch, as_graph=as_graph)
        return Pass(batch.tokens(rows), batch.positions(rows), hidden, logits, inputs, replay)
