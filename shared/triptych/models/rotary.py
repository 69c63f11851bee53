"""The table of rotary angles, computed in float32 as transformers computes it."""

import math
from typing import Any

import torch
from torch import Tensor

from triptych.core.errors import StartupError


def rotary_table(config: dict[str, Any], head_size: int, positions: int) -> Tensor:
    return rotary_rows(rotary_frequencies(config, head_size), torch.arange(positions))


def rotary_rows(frequencies: Tensor, positions: Tensor) -> Tensor:
    """[positions, head_size]: cosines, then sines."""
    angles = torch.outer(positions.float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def rotary_frequencies(config: dict[str, Any], head_size: int) -> Tensor:
    # transformers 5 gathers under `rope_parameters` what older configs keep in two fields.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10_000.0
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, head_size, 2).float() / head_size)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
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
