"""The table of rotary angles, computed in float32 as transformers computes it."""

import math
from typing import Any

import torch
from torch import Tensor

from triptych.core.errors import StartupError
from triptych.kernels.transfer import to_device


def rotary_table(rope: dict[str, Any], head_size: int, positions: int) -> Tensor:
    return rotary_rows(rotary_frequencies(rope, head_size), torch.arange(positions))


def rotary_rows(frequencies: Tensor, positions: Tensor) -> Tensor:
    """[positions, head_size]: cosines, then sines."""
    angles = torch.outer(positions.float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def rotary_frequencies(rope: dict[str, Any], head_size: int) -> Tensor:
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default" | "mrope":
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":
            # Slow rotations are stretched, fast ones are kept, and those between are blended.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies *= kept + (1 - kept) / rope["factor"]
        case other:
            raise StartupError(
                f"config.json names the rope type {other!r}; supported: default, linear, llama3"
            )
    return frequencies


class PictureRotary:
    """M-RoPE: each frequency follows one of three positions, so a step has a table of its own rows."""

    def __init__(self, table: Tensor, axes: tuple[int, ...], max_rows: int) -> None:
        if len(axes) != 3 or 2 * sum(axes) != table.shape[1]:
            raise StartupError(
                f"config.json's mrope_section {list(axes)} must add up to {table.shape[1] // 2}"
            )
        self._table, self.rows = table, table.new_empty(max_rows, table.shape[1])
        self._axes = torch.tensor([axis for axis, count in enumerate(axes) for _ in range(count)] * 2).to(
            table.device
        )

    def set(self, positions: Tensor) -> None:
        """[3, rows]"""
        lines = to_device(positions, self._table.device)[self._axes].T
        torch.gather(self._table, 0, lines, out=self.rows[: len(lines)])
