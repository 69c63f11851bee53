"""Lays a weight out as the panels that `tile` reads, a few at a time, so that loading takes little room."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from triptych.kernels.cpu import compact
from triptych.kernels.cpu.linear import BFLOAT16, COMPACT, FLOAT16, FLOAT32, FOUR_BITS, FP8_CODES
from triptych.kernels.cpu.memory import Arena
from triptych.kernels.cpu.target import COMPACTS, LANES, PANEL, WIDENS_FLOAT16
from triptych.kernels.interface import Activation, Linear
from triptych.kernels.quantization import QuantizedWeight, Weight

_WEIGHT_TYPES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
_WORTH_COMPACTING = 0.85
"""The largest share of the plain size that repays the work of expanding."""
_PANELS_AT_ONCE = 4
"""So few stay in the processor's cache through all the passes."""


@dataclass(frozen=True)
class PackedLinear(Linear):
    weight_type: int
    offsets: Tensor
    """Of each panel, in bytes, and then of the end."""
    floor: int = 0
    """Of compact panels."""
    table: Tensor | None = None
    group: int = 0
    has_offsets: bool = False
    """Like the two before, of quantised panels."""


def pack(
    weight: Weight, bias: Tensor | None, activation: Activation, small_batch: bool, arena: Arena
) -> PackedLinear:
    (rows, inputs), parts = weight.shape, 2 if activation.is_gated else 1
    bias = None if bias is None else torch.cat(list(_by_panel(bias.float(), parts)))
    layer, count = (bias, activation, inputs, rows // parts), -(-rows // PANEL)
    if isinstance(weight, QuantizedWeight):
        stored, offsets = _store_even(_quantised_panels(weight, parts), count, arena)
        kind, has_offsets = FP8_CODES if weight.table is None else FOUR_BITS, weight.offsets is not None
        table = None if weight.table is None else weight.table.clone()
        return PackedLinear(stored, *layer, kind, offsets, 0, table, weight.group, has_offsets)

    dtype = _narrowest_exact(weight)
    if COMPACTS and small_batch and dtype == torch.bfloat16 and inputs % compact.GROUP_LINES == 0:
        floor = compact.choose_floor(_halves(weight[:: rows // 64 + 1].to(dtype)))
        streams, sizes = zip(
            *(compact.compress(_halves(each), floor) for each in _plain_panels(weight, parts, dtype)),
            strict=True,
        )
        if (
            size := sum(stream.nbytes for stream in streams)
        ) <= _WORTH_COMPACTING * count * PANEL * inputs * 2:
            stored = arena.take(size // 2, torch.uint16)
            np.concatenate(streams, out=stored.numpy())
            return PackedLinear(
                stored, *layer, COMPACT, torch.from_numpy(np.concatenate([[0], *sizes]).cumsum()), floor
            )
    stored, offsets = _store_even(_plain_panels(weight, parts, dtype), count, arena)
    return PackedLinear(stored, *layer, _WEIGHT_TYPES[dtype], offsets)


def _store_even(runs: Iterable[Tensor], count: int, arena: Arena) -> tuple[Tensor, Tensor]:
    """Panels of one size, and their offsets."""
    stored, done = torch.empty(0), 0
    for run in runs:
        stored = stored if done else arena.take(count * run[0].numel(), run.dtype).view(count, *run.shape[1:])
        stored[done : done + len(run)] = run
        done += len(run)
    return stored, torch.arange(count + 1) * stored[0].nbytes


def _plain_panels(weight: Tensor, parts: int, dtype: torch.dtype) -> Iterator[Tensor]:
    for panels in _by_panel(weight, parts):
        lines = panels.to(dtype).transpose(1, 2)
        yield (
            lines.unflatten(2, (-1, 2, LANES)).transpose(3, 4).flatten(2)
            if dtype == torch.bfloat16
            else lines
        )


def _quantised_panels(weight: QuantizedWeight, parts: int) -> Iterator[Tensor]:
    tensors = [each for each in (weight.scales, weight.offsets, weight.codes) if each is not None]
    for run in zip(*(_by_panel(each, parts) for each in tensors), strict=True):
        *factors, codes = (each.transpose(1, 2) for each in run)
        if weight.table is not None:
            low, high = codes.unflatten(2, (-1, 2, LANES)).unbind(3)
            codes = low | high << 4
        yield torch.cat([each.contiguous().flatten(1).view(torch.uint8) for each in (*factors, codes)], dim=1)


def _halves(values: Tensor) -> compact.Halves:
    return values.contiguous().view(torch.uint16).numpy()


def _narrowest_exact(weight: Tensor) -> torch.dtype:
    """Many float32 checkpoints, Whisper's among them, hold 16-bit values. Half the bytes is twice as fast."""
    for dtype in (torch.bfloat16, torch.float16) if WIDENS_FLOAT16 else (torch.bfloat16,):
        if weight.dtype == dtype:
            return dtype
        if weight.dtype == torch.float32 and all(
            torch.equal(part.to(dtype).float(), part) for part in weight.split(256)
        ):
            return dtype
    return torch.float32


def _by_panel(rows: Tensor, parts: int) -> Iterator[Tensor]:
    """[outputs, ...] as runs of [panel, PANEL, ...], padded with zeros. Each part fills its share of one."""
    width = PANEL // parts
    for run in zip(*(part.split(_PANELS_AT_ONCE * width) for part in rows.chunk(parts)), strict=True):
        padding = rows.new_zeros(-len(run[0]) % width, *rows.shape[1:])
        yield torch.cat([torch.cat([piece, padding]).unflatten(0, (-1, width)) for piece in run], dim=1)
