"""Lays a weight out as the panels that `tile` reads."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from triptych.kernels.cpu import compact
from triptych.kernels.cpu.linear import BFLOAT16, COMPACT, FLOAT16, FLOAT32
from triptych.kernels.cpu.memory import Arena
from triptych.kernels.cpu.target import COMPACTS, LANES, PANEL, WIDENS_FLOAT16
from triptych.kernels.interface import Activation, Linear

_WEIGHT_TYPES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
_WORTH_COMPACTING = 0.85
"""The largest share of the plain size that repays the work of expanding."""


@dataclass(frozen=True)
class PackedLinear(Linear):
    weight_type: int
    offsets: Tensor
    """Of each panel, in bytes, and then of the end."""
    floor: int = 0
    """Of compact panels."""


def pack(
    weight: Tensor, bias: Tensor | None, activation: Activation, few_rows: bool, arena: Arena
) -> PackedLinear:
    (rows, inputs), parts = weight.shape, 2 if activation is Activation.SWIGLU else 1
    panels = _by_panel(_narrowest_exact(weight), parts)
    weight_type, floor = _WEIGHT_TYPES[panels.dtype], 0
    if weight_type == BFLOAT16:
        values = panels.unflatten(1, (-1, 2, LANES)).permute(0, 4, 1, 3, 2).contiguous()
    else:
        values = panels.transpose(1, 2)
    sizes = np.full(len(values), inputs * PANEL * values.dtype.itemsize)

    if COMPACTS and few_rows and weight_type == BFLOAT16 and inputs % compact.GROUP_LINES == 0:
        halves = values.view(torch.uint16).numpy().reshape(len(values), inputs, PANEL)
        floor = compact.choose_floor(halves)
        # A few panels at a time, which stay in the processor's cache through all the passes.
        streams, counts = zip(
            *(compact.compress(halves[at : at + 4], floor) for at in range(0, len(halves), 4)), strict=True
        )
        if sum(stream.nbytes for stream in streams) <= _WORTH_COMPACTING * halves.nbytes:
            weight_type, values, sizes = (
                COMPACT,
                torch.from_numpy(np.concatenate(streams)),
                np.concatenate(counts),
            )

    stored = arena.take(values.numel(), values.dtype).view(values.shape).copy_(values)
    offsets = torch.from_numpy(np.concatenate([[0], sizes.cumsum()]))
    bias = None if bias is None else _by_panel(bias.to(torch.float32, copy=True), parts)
    return PackedLinear(stored, bias, activation, inputs, rows // parts, weight_type, offsets, floor)


def _narrowest_exact(weight: Tensor) -> Tensor:
    """Many float32 checkpoints, Whisper's among them, hold 16-bit values. Half the bytes is twice as fast."""
    for dtype in (torch.bfloat16, torch.float16) if WIDENS_FLOAT16 else (torch.bfloat16,):
        if weight.dtype == dtype:
            return weight
        if weight.dtype == torch.float32 and all(
            torch.equal(part.to(dtype).float(), part) for part in weight.split(256)
        ):
            return weight.to(dtype)
    return weight.float()


def _by_panel(rows: Tensor, parts: int) -> Tensor:
    """[outputs, ...] as [panel, PANEL, ...], padded with zeros. A panel takes alike from each part."""
    width = PANEL // parts
    pieces = []
    for piece in rows.chunk(parts):
        if missing := -len(piece) % width:
            piece = torch.cat([piece, piece.new_zeros(missing, *piece.shape[1:])])
        pieces.append(piece.unflatten(0, (-1, width)))
    return pieces[0] if parts == 1 else torch.cat(pieces, dim=1)
