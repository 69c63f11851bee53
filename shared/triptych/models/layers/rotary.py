"""Rotary position embeddings as tables of cosines and sines, computed in float32 as transformers does."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from triptych.checkpoints.rope_overrides import rope_type
from triptych.core.errors import StartupError
from triptych.kernels.transfer import to_device
from triptych.models.rope_scaling import attention_factor
from triptych.models.specs import RopeSpec

_POSITIONS_PER_CHUNK = 16384
"""The rows of a table that are computed at a time, which bounds the size of the temporaries."""


def inverse_frequencies(rope_parameters: Mapping[str, Any], rotary_dim: int) -> Tensor:
    """Returns the [rotary_dim // 2] angles, in radians for each position, after any RoPE scaling."""
    exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
    inv_freq: Tensor = 1.0 / rope_parameters["rope_theta"] ** exponents
    match rope_type(rope_parameters):
        case "default" | "mrope":
            return inv_freq
        case "linear":
            return inv_freq / float(rope_parameters["factor"])
        case "proportional":
            # Only the highest frequencies rotate, though pairs and exponents span the whole head.
            num_rotating = int(rope_parameters.get("partial_rotary_factor", 1.0) * rotary_dim // 2)
            inv_freq[num_rotating:] = 0
            return inv_freq / float(rope_parameters.get("factor", 1.0))
        case "llama3":
            # Low frequencies are scaled down, high ones are kept, and those between are blended.
            num_rotations = rope_parameters["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
            low = rope_parameters["low_freq_factor"]
            high = rope_parameters["high_freq_factor"]
            smooth: Tensor = ((num_rotations - low) / (high - low)).clamp(0, 1)
            return inv_freq * (smooth + (1 - smooth) / float(rope_parameters["factor"]))
        case "yarn":
            ramp = _yarn_ramp(rope_parameters, rotary_dim)
            return inv_freq * (1 - ramp) + inv_freq / float(rope_parameters["factor"]) * ramp
        case other:
            raise StartupError(
                f"the rope type {other!r} is not one of default, linear, llama3, proportional and yarn"
            )


def _yarn_ramp(rope_parameters: Mapping[str, Any], rotary_dim: int) -> Tensor:
    """Returns how far YaRN scales each frequency, from 0 for the high ones to 1 for the low ones."""

    def index_of_frequency(num_rotations: float) -> float:
        """The fractional index of the frequency that turns this often in the original context."""
        inverse = rope_parameters["original_max_position_embeddings"] / (2 * math.pi * num_rotations)
        return rotary_dim / 2 * math.log(inverse, rope_parameters["rope_theta"])

    low = index_of_frequency(rope_parameters.get("beta_fast") or 32)
    high = index_of_frequency(rope_parameters.get("beta_slow") or 1)
    if rope_parameters.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rotary_dim - 1)
    return ((torch.arange(rotary_dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def position_table(spec: RopeSpec, num_positions: int) -> Tensor:
    """Returns the `cos_sin_table` of all positions below `num_positions`."""
    inv_freq = inverse_frequencies(spec.parameters, spec.rotary_dim)
    factor = attention_factor(spec.parameters)
    table = torch.empty(num_positions, spec.rotary_dim)
    for positions in torch.arange(num_positions).split(_POSITIONS_PER_CHUNK):
        table[positions] = cos_sin_table(inv_freq, positions) * factor
    return table


def cos_sin_table(inv_freq: Tensor, positions: Tensor) -> Tensor:
    """Returns [len(positions), rotary_dim]: each position's cosines, then its sines."""
    angles = torch.outer(positions.float(), inv_freq)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class MRotaryEmbedding:
    """Qwen-VL's M-RoPE, in which each frequency follows a token's time, height or width position.

    The kernels take one position for a token. So before each step, every token's cosines and sines are
    computed into its own row of `step_table`, and the token's index in the batch serves as its position.
    No table of all positions is kept, which for Qwen3-VL's context would take 128 MiB on every rank.
    """

    def __init__(self, spec: RopeSpec, step_table: Tensor) -> None:
        """`step_table` is a buffer of [max_tokens, rotary_dim]."""
        self.step_table = step_table
        self._inv_freq = inverse_frequencies(spec.parameters, spec.rotary_dim).to(step_table.device)
        self._attention_factor = attention_factor(spec.parameters)
        self._axis_of_frequency = torch.tensor(_mrope_axes(spec)).to(step_table.device)

    def set_positions(self, positions: Tensor) -> None:
        """Fills `step_table` from the [3, num_tokens] positions of a step."""
        position_of_frequency = to_device(positions, self.step_table.device)[self._axis_of_frequency].T
        # A float32 cosine's last bit may depend on its place in a vector, and so on the batch.
        angles = (position_of_frequency.float() * self._inv_freq).double()
        self.step_table[: len(angles)] = (
            torch.cat([angles.cos(), angles.sin()], dim=1) * self._attention_factor
        )


def _mrope_axes(spec: RopeSpec) -> list[int]:
    """For each frequency, the position that it follows: 0 for time, 1 for height and 2 for width."""
    section = spec.mrope_section
    num_frequencies = spec.rotary_dim // 2
    if len(section) != 3 or sum(section) != num_frequencies:
        raise StartupError(f"config.json's mrope_section {list(section)} must add up to {num_frequencies}")
    if not spec.mrope_interleaved:
        return [axis for axis, count in enumerate(section) for _ in range(count)]
    # Time also takes the turns of an axis that has had its share.
    return [index % 3 if index // 3 < section[index % 3] else 0 for index in range(num_frequencies)]
