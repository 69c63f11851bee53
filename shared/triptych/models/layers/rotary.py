"""Rotary position embeddings as tables of cosines and sines, computed in float32 as transformers does."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from triptych.core.errors import StartupError
from triptych.kernels.transfer import to_device


def inverse_frequencies(rope_parameters: Mapping[str, Any], rotary_dim: int) -> Tensor:
    """Returns the [rotary_dim // 2] angles, in radians for each position, after any RoPE scaling."""
    exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
    inv_freq: Tensor = 1.0 / rope_parameters["rope_theta"] ** exponents
    match rope_parameters.get("rope_type") or rope_parameters.get("type") or "default":
        case "default" | "mrope":
            return inv_freq
        case "linear":
            return inv_freq / float(rope_parameters["factor"])
        case "llama3":
            # Low frequencies are scaled down, high ones are kept, and those between are blended.
            num_rotations = rope_parameters["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
            low = rope_parameters["low_freq_factor"]
            high = rope_parameters["high_freq_factor"]
            smooth: Tensor = ((num_rotations - low) / (high - low)).clamp(0, 1)
            return inv_freq * (smooth + (1 - smooth) / float(rope_parameters["factor"]))
        case other:
            raise StartupError(
                f"config.json names the rope type {other!r}; supported: default, linear, llama3"
            )


def cos_sin_table(inv_freq: Tensor, positions: Tensor) -> Tensor:
    """Returns [len(positions), rotary_dim]: each position's cosines, then its sines."""
    angles = torch.outer(positions.float(), inv_freq)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class MRotaryEmbedding:
    """Qwen-VL's M-RoPE, in which each frequency follows a token's time, height or width position.

    The kernels take one position for a token. So before each step, every token's cosines and sines are
    gathered into its own row of `step_table`, and the token's index in the batch serves as its position.
    """

    def __init__(self, table: Tensor, mrope_section: tuple[int, ...], max_tokens: int) -> None:
        rotary_dim = table.shape[1]
        if len(mrope_section) != 3 or 2 * sum(mrope_section) != rotary_dim:
            raise StartupError(
                f"config.json's mrope_section {list(mrope_section)} must add up to {rotary_dim // 2}"
            )
        self._table = table
        self.step_table = table.new_empty(max_tokens, rotary_dim)
        axis_of_frequency = [axis for axis, count in enumerate(mrope_section) for _ in range(count)]
        self._axis_of_column = torch.tensor(axis_of_frequency * 2).to(table.device)

    def set_positions(self, positions: Tensor) -> None:
        """Fills `step_table` from the [3, num_tokens] positions of a step."""
        position_of_element = to_device(positions, self._table.device)[self._axis_of_column].T
        torch.gather(self._table, 0, position_of_element, out=self.step_table[: positions.shape[1]])
