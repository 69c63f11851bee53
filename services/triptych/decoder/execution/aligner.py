"""Finds where in a recording each token of a prompt was said, from the cross-attention that it causes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from triptych.core.prompt import Alignment

_SMOOTHING_ROWS = 7


class Aligner:
    """The engine's thread fills it in. `rows` is slow, and is for another thread after the request."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        self._keys = np.empty(0, np.float32)
        self._queries: list[NDArray[np.float32]] = []

    def begin(self, keys: NDArray[np.float32]) -> None:
        """[heads, encoder rows, head size]"""
        self._keys, self._queries = keys[:, : self._alignment.num_encoder_tokens], []

    def add(self, queries: NDArray[np.float32]) -> None:
        """[heads, positions, head size]"""
        self._queries.append(queries)

    def rows(self) -> list[int]:
        """For each position from the alignment's first, the encoder row at which its attention begins."""
        queries = np.concatenate(self._queries, axis=1)
        # Not a matrix product, whose threads would compete with the model's.
        scores = np.einsum("hpd,hrd->hpr", queries, self._keys) / queries.shape[2] ** 0.5
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        weights = (weights - weights.mean(axis=1, keepdims=True)) / (
            weights.std(axis=1, keepdims=True) + 1e-20
        )
        smooth = np.mean([_running_median(head[self._alignment.start :]) for head in weights], axis=0)
        return cheapest_path(-smooth)


def _running_median(values: NDArray[np.float32]) -> NDArray[np.float32]:
    half = _SMOOTHING_ROWS // 2
    padded = np.pad(values, ((0, 0), (half, half)), "reflect")
    return np.sort(sliding_window_view(padded, _SMOOTHING_ROWS, axis=1))[..., half]


def cheapest_path(costs: NDArray[np.float32]) -> list[int]:
    """Dynamic time warping from corner to corner. Gives the column at which the path enters each line."""
    sums = costs.cumsum(axis=1, dtype=np.float64)
    totals = [sums[0]]
    for line, running in zip(costs[1:], sums[1:], strict=True):
        entering = np.minimum(totals[-1], np.r_[np.inf, totals[-1][:-1]])
        totals.append(running + np.minimum.accumulate(entering + line - running))

    column, entries = costs.shape[1] - 1, [0] * len(costs)
    for index in range(len(costs) - 1, 0, -1):
        above = totals[index - 1]
        while column and totals[index][column - 1] < min(above[column], above[column - 1]):
            column -= 1
        entries[index] = column
        column -= bool(column and above[column - 1] <= above[column])
    return entries
