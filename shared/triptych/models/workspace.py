"""The buffers of a pass, and where its rows stand."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from triptych.kernels.interface import Visibility


@dataclass(frozen=True)
class Placement:
    """Where the rows of a batch stand in their sequences and in the cache."""

    positions: Tensor
    """Lines of the rotary table."""
    slots: Tensor
    visible: Visibility
    cross_visible: Visibility | None = None


class Workspace:
    """A buffer is made at its first use and never moves, so a pass can be captured."""

    def __init__(self, max_rows: int, allocate: Callable[[int, int], Tensor]) -> None:
        self._max_rows, self._allocate = max_rows, allocate
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def take(self, name: str, rows: int, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self._allocate(self._max_rows, int(width))
        return self._buffers[name, width][:rows]
