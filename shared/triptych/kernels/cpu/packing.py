"""Lays a weight out as the panels that `tile` reads."""

import torch
from torch import Tensor

from triptych.kernels.cpu.memory import Arena
from triptych.kernels.cpu.target import LANES, PANEL, WIDENS_FLOAT16
from triptych.kernels.interface import Activation, Linear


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


def pack(weight: Tensor, bias: Tensor | None, activation: Activation, arena: Arena) -> Linear:
    parts = 2 if activation is Activation.SWIGLU else 1
    panels = _by_panel(_narrowest_exact(weight), parts).transpose(1, 2)
    packed = arena.take(panels.numel(), panels.dtype).view(panels.shape)
    if panels.dtype == torch.bfloat16:
        packed.unflatten(2, (-1, LANES, 2)).copy_(panels.unflatten(2, (-1, 2, LANES)).transpose(3, 4))
    else:
        packed.copy_(panels)
    bias = torch.zeros(len(weight)) if bias is None else bias.to(torch.float32, copy=True)
    return Linear(packed, _by_panel(bias, parts), activation, weight.shape[1], len(weight) // parts)
