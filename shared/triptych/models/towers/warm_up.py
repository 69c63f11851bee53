"""Short passes for warming up, which show that a tower works at a fraction of the cost of an item.

A tower of fixed length has no small input: one crop takes a CPU seconds or minutes. Its warm-up pass runs
every layer on only the first few tokens. The embeddings have the right shape, and mean nothing.
"""

import contextvars
from collections.abc import Sequence

from torch import Tensor

from triptych.models.towers.interface import Tower, TowerInputs, TowerPass

WARM_UP_TOKENS = 16
is_warming_up = contextvars.ContextVar("is_warming_up", default=False)
"""Whether the pass that is running is a `WarmUpTower`'s."""


class WarmUpTower(Tower):
    """Runs another tower's passes as warm-up passes. As a tower apart, it never joins that one's batches."""

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self.input_specs = tower.input_specs
        self.max_num_seqs = tower.max_num_seqs

    def check_inputs(self, inputs: TowerInputs) -> None:
        self._tower.check_inputs(inputs)

    def seq_len(self, inputs: TowerInputs) -> int:
        return self._tower.seq_len(inputs)

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        # Other passes may run wherever this one yields, so the variable is set in a context of its own.
        context = contextvars.copy_context()
        context.run(is_warming_up.set, True)
        tower_pass = self._tower.encode(items)
        while True:
            try:
                context.run(next, tower_pass)
            except StopIteration as stop:
                embeddings: list[Tensor] = stop.value
                return embeddings
            yield
