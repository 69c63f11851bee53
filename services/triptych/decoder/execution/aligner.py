"""Aligns a transcript's tokens with its audio by Whisper's cross-attention, for word timestamps."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_MEDIAN_FILTER_WIDTH = 7


def align(queries: NDArray[np.float32], keys: NDArray[np.float32], start: int) -> list[int]:
    """Returns, for each token from `start` on, the encoder position at which its attention begins.

    `queries` is [num_heads, num_tokens, head_dim] and `keys` is [num_heads, num_encoder_tokens, head_dim].
    """
    # Not a matrix product, whose BLAS threads would compete with the model's.
    scores = np.einsum("hqd,hkd->hqk", queries, keys) / queries.shape[2] ** 0.5
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    mean = weights.mean(axis=1, keepdims=True)
    std = weights.std(axis=1, keepdims=True)
    standardized = (weights - mean) / (std + 1e-20)
    smoothed = np.mean([_median_filter(head[start:]) for head in standardized], axis=0)
    return dynamic_time_warping(-smoothed)


def dynamic_time_warping(costs: NDArray[np.float32]) -> list[int]:
    """Finds the cheapest monotonic path between opposite corners. Returns its first column in each row."""
    # totals[row][column] is the cost of the cheapest path to that cell. With prefix sums, a row's running
    # minimum replaces the usual loop over its columns.
    prefix_sums = costs.cumsum(axis=1, dtype=np.float64)
    totals = [prefix_sums[0]]
    for row_costs, row_sums in zip(costs[1:], prefix_sums[1:], strict=True):
        from_diagonal = np.r_[np.inf, totals[-1][:-1]]
        from_previous_row = np.minimum(totals[-1], from_diagonal)
        totals.append(row_sums + np.minimum.accumulate(from_previous_row + row_costs - row_sums))

    first_columns = [0] * len(costs)
    column = costs.shape[1] - 1
    for row in range(len(costs) - 1, 0, -1):
        above = totals[row - 1]
        while column and totals[row][column - 1] < min(above[column], above[column - 1]):
            column -= 1
        first_columns[row] = column
        if column and above[column - 1] <= above[column]:
            column -= 1
    return first_columns


def _median_filter(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Smooths each row of a matrix with a running median."""
    half_width = _MEDIAN_FILTER_WIDTH // 2
    padded = np.pad(values, ((0, 0), (half_width, half_width)), "reflect")
    return np.sort(sliding_window_view(padded, _MEDIAN_FILTER_WIDTH, axis=1))[..., half_width]
