"""The fixed position embeddings of audio towers."""

import math

import torch
from torch import Tensor

_MAX_TIMESCALE = 10_000


def sinusoids(num_positions: int, width: int) -> Tensor:
    """Returns Whisper's position embeddings, [num_positions, width]: the sines, then the cosines."""
    num_frequencies = width // 2
    log_step = math.log(_MAX_TIMESCALE) / (num_frequencies - 1)
    angles = torch.outer(torch.arange(num_positions), torch.exp(-log_step * torch.arange(num_frequencies)))
    return torch.cat([angles.sin(), angles.cos()], dim=1)
