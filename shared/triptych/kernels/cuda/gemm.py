"""Linear layers on a GPU: cuBLAS for plain weights, and a Triton GEMM for quantized weights and experts.

Both end in one epilogue, which applies the bias, the activation and the residual. M counts tokens, K input
features and N the weight's rows, of which a gated layer has two for each output. A quantized GEMM with too
few tiles to fill the GPU divides K among programs (split-K), and the epilogue's own kernel adds their sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.kernels.cuda.experts import CudaExperts
from triptych.kernels.cuda.packing import CudaLinear
from triptych.kernels.cuda.triton_utils import (
    PROGRAMS_TO_FILL_GPU,
    Pointer,
    Scalar,
    find_tile,
    fp8_to_float32,
    max_num_tiles,
    pad_num_segments,
)
from triptych.kernels.interface import Activation
from triptych.kernels.quantization import CodeType

_GELU = tl.constexpr(int(Activation.GELU))
_GELU_TANH = tl.constexpr(int(Activation.GELU_TANH))
_QUICK_GELU = tl.constexpr(int(Activation.QUICK_GELU))
_SWIGLU = tl.constexpr(int(Activation.SWIGLU))
_GEGLU_TANH = tl.constexpr(int(Activation.GEGLU_TANH))
_SILU_AND_MUL = tl.constexpr(int(Activation.SILU_AND_MUL))
_GELU_TANH_AND_MUL = tl.constexpr(int(Activation.GELU_TANH_AND_MUL))
_TABLE4 = tl.constexpr(int(CodeType.TABLE4))
_INT4 = tl.constexpr(int(CodeType.INT4))
_INT8 = tl.constexpr(int(CodeType.INT8))
_FP8 = tl.constexpr(int(CodeType.FP8))
_SMALL_BLOCK_M = 16
_BLOCK_K = 64
_MIN_K_BLOCKS_PER_SPLIT = 4
_MAX_K_SPLITS = 16
_EPILOGUE_BLOCK_M = 8
_EPILOGUE_BLOCK_N = 256


@triton.jit
def _gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _epilogue(
    acc: tl.tensor,
    out_row_ptrs: tl.tensor,
    row_mask: tl.tensor,
    bias_ptr: Pointer,
    bias_offset: Scalar,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Applies the bias and the activation to the tile `acc`, and writes or adds it to the output.

    `out_row_ptrs` and `row_mask` are [BLOCK_M, 1], and `program_id(1)` selects the tile's columns.
    """
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + bias_offset + columns, mask=columns < N, other=0.0).to(tl.float32)
    if ACTIVATION == _SWIGLU or ACTIVATION == _GEGLU_TANH:  # noqa: SIM109 (Triton has no `in`)
        gate, up = tl.split(tl.reshape(acc, (BLOCK_M, BLOCK_N // 2, 2)))
        activated = gate * tl.sigmoid(gate) if ACTIVATION == _SWIGLU else _gelu_tanh(gate)
        y = activated * up
        out_columns = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        mask = row_mask & (out_columns < N // 2)
    else:
        y = acc
        out_columns = columns
        mask = row_mask & (columns < N)
    if ACTIVATION == _GELU:
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == _GELU_TANH:
        y = _gelu_tanh(y)
    elif ACTIVATION == _QUICK_GELU:
        y *= tl.sigmoid(1.702 * y)
    elif ACTIVATION == _SILU_AND_MUL:
        y *= tl.sigmoid(y) * tl.load(out_row_ptrs + out_columns, mask=mask, other=0.0).to(tl.float32)
    elif ACTIVATION == _GELU_TANH_AND_MUL:
        y = _gelu_tanh(y) * tl.load(out_row_ptrs + out_columns, mask=mask, other=0.0).to(tl.float32)
    if ADD:
        y += tl.load(out_row_ptrs + out_columns, mask=mask, other=0.0).to(tl.float32)
    tl.store(out_row_ptrs + out_columns, y, mask=mask)


@triton.jit(do_not_specialize=["M", "num_splits"])
def _epilogue_kernel(
    acc_ptr: Pointer,
    num_splits: Scalar,
    out_ptr: Pointer,
    out_stride: Scalar,
    bias_ptr: Pointer,
    M: Scalar,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Runs the epilogue over the sum of a GEMM's [num_splits, M, N] results."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row_mask = rows < M
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for split in range(num_splits):
        split_ptrs = acc_ptr + (split * M + rows) * N + columns
        acc += tl.load(split_ptrs, mask=row_mask & (columns < N), other=0.0).to(tl.float32)
    _epilogue(
        acc,
        out_row_ptrs=out_ptr + rows * out_stride,
        row_mask=row_mask,
        bias_ptr=bias_ptr,
        bias_offset=0,
        N=N,
        ACTIVATION=ACTIVATION,
        ADD=ADD,
        BLOCK_M=BLOCK_M,
        BLOCK_N=BLOCK_N,
    )


@triton.jit
def _load_weight_tile(
    weight_ptr: Pointer,
    scales_ptr: Pointer,
    offsets_ptr: Pointer,
    table_ptr: Pointer,
    group_indices_ptr: Pointer,
    slot: Scalar,
    rows: tl.tensor,
    row_mask: tl.tensor,
    k_start: Scalar,
    K: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads weight[rows, k_start : k_start + BLOCK_K], and dequantizes it unless CODE_TYPE is 0."""
    ks = k_start + tl.arange(0, BLOCK_K)[None, :]
    mask = row_mask & (ks < K)
    if CODE_TYPE == _TABLE4 or CODE_TYPE == _INT4:  # noqa: SIM109 (Triton has no `in`)
        row_bytes: tl.constexpr = (K + 1) // 2
        byte_indices = k_start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        byte_mask = row_mask & (byte_indices < row_bytes)
        code_pairs = tl.load(weight_ptr + rows * row_bytes + byte_indices, mask=byte_mask, other=0)
        codes = tl.interleave(code_pairs & 15, code_pairs >> 4).to(tl.int32)
        values = ((codes ^ 8) - 8).to(tl.float32) if CODE_TYPE == _INT4 else tl.load(table_ptr + codes)
    elif CODE_TYPE == _INT8:
        codes = tl.load(weight_ptr + rows * K + ks, mask=mask, other=0)
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif CODE_TYPE == _FP8:
        values = fp8_to_float32(tl.load(weight_ptr + rows * K + ks, mask=mask, other=0))
    else:
        values = tl.load(weight_ptr + rows * K + ks, mask=mask, other=0.0)
    if CODE_TYPE != 0:
        first_groups = rows * NUM_GROUPS
        if group_indices_ptr is not None:
            groups = first_groups + tl.load(group_indices_ptr + slot * K + ks, mask=ks < K, other=0)
            group_mask = mask
        elif GROUP_SIZE % BLOCK_K == 0 or GROUP_SIZE >= K:
            # Each row of the tile lies within one group, and needs only one scale.
            groups = first_groups + k_start // GROUP_SIZE
            group_mask = row_mask
        else:
            groups = first_groups + ks // GROUP_SIZE
            group_mask = mask
        values *= tl.load(scales_ptr + groups, mask=group_mask, other=0.0)
        if offsets_ptr is not None:
            values += tl.load(offsets_ptr + groups, mask=group_mask, other=0.0)
    return values


@triton.jit(do_not_specialize=["M", "num_experts"])
def _gemm_kernel(
    x_ptr: Pointer,
    x_stride: Scalar,
    out_ptr: Pointer,
    out_stride: Scalar,
    split_out_ptr: Pointer,
    weight_ptr: Pointer,
    scales_ptr: Pointer,
    offsets_ptr: Pointer,
    table_ptr: Pointer,
    group_indices_ptr: Pointer,
    bias_ptr: Pointer,
    tokens_per_expert_ptr: Pointer,
    slots_ptr: Pointer,
    num_experts: Scalar,
    M: Scalar,
    N: tl.constexpr,
    K: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """Computes one [BLOCK_M, BLOCK_N] tile of a linear layer.

    With `tokens_per_expert_ptr`, the GEMM is grouped, and the weight is an `ExpertStack` of [N, K] slots.
    With `split_out_ptr`, `program_id(2)` selects a part of K, whose sums go there without the epilogue.
    """
    if tokens_per_expert_ptr is None:
        slot = 0
        first_row = tl.program_id(0) * BLOCK_M
        end_row = M
    else:
        slot, first_row, end_row = find_tile(tokens_per_expert_ptr, num_experts, BLOCK_M, BLOCK_EXPERTS)
        if slots_ptr is not None:
            slot = tl.load(slots_ptr + slot, mask=first_row < end_row, other=-1)
            end_row = tl.where(slot < 0, first_row, end_row)
    if first_row < end_row:
        rows = first_row.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
        row_mask = rows < end_row
        ns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        weight_rows = slot * N + ns
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        num_k_blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
        first_block = 0
        end_block = num_k_blocks
        if split_out_ptr is not None:
            first_block = tl.program_id(2) * num_k_blocks // tl.num_programs(2)
            end_block = (tl.program_id(2) + 1) * num_k_blocks // tl.num_programs(2)
        for k_block in range(first_block, end_block):
            k_start = k_block * BLOCK_K
            ks = k_start + tl.arange(0, BLOCK_K)[None, :]
            x = tl.load(x_ptr + rows * x_stride + ks, mask=row_mask & (ks < K), other=0.0)
            weight = _load_weight_tile(
                weight_ptr,
                scales_ptr,
                offsets_ptr,
                table_ptr,
                group_indices_ptr,
                slot=slot,
                rows=weight_rows,
                row_mask=ns < N,
                k_start=k_start,
                K=K,
                CODE_TYPE=CODE_TYPE,
                GROUP_SIZE=GROUP_SIZE,
                NUM_GROUPS=NUM_GROUPS,
                BLOCK_K=BLOCK_K,
            )
            acc = tl.dot(x, tl.trans(weight.to(x.dtype)), acc, input_precision="ieee")
        if split_out_ptr is not None:
            columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            split_ptrs = split_out_ptr + (tl.program_id(2) * M + rows) * N + columns
            tl.store(split_ptrs, acc, mask=row_mask & (columns < N))
        else:
            _epilogue(
                acc,
                out_row_ptrs=out_ptr + rows * out_stride,
                row_mask=row_mask,
                bias_ptr=bias_ptr,
                bias_offset=slot * N,
                N=N,
                ACTIVATION=ACTIVATION,
                ADD=ADD,
                BLOCK_M=BLOCK_M,
                BLOCK_N=BLOCK_N,
            )


def linear(x: Tensor, layer: CudaLinear, out: Tensor, *, add: bool) -> None:
    """Implements `Kernels.linear`."""
    if layer.code_type:
        _triton_gemm(x, layer, out, add=add)
    else:
        _cublas_gemm(x, layer, out, add=add)


def grouped_linear(x: Tensor, experts: CudaExperts, tokens_per_expert: Tensor, out: Tensor) -> None:
    """Implements `Kernels.grouped_linear`. Most checkpoints' experts are one stack."""
    for stack in experts.stacks:
        _triton_gemm(x, stack.first, out[:, stack.columns], tokens_per_expert, stack.slots)


def project_heads(x: Tensor, heads: CudaExperts, out: Tensor) -> None:
    """Multiplies [num_tokens, num_heads, K] by each head's plain weight, in one batched cuBLAS GEMM."""
    [stack] = heads.stacks
    n, k = stack.first.weight.shape
    weights = stack.first.weight.as_strided((len(heads), n, k), (n * k, k, 1))
    out.copy_(torch.bmm(x.transpose(0, 1), weights.transpose(1, 2)).transpose(0, 1))


def _triton_gemm(
    x: Tensor,
    layer: CudaLinear,
    out: Tensor,
    tokens_per_expert: Tensor | None = None,
    slots: Tensor | None = None,
    *,
    add: bool = False,
) -> None:
    """Chooses a tile shape and launches `_gemm_kernel`."""
    m = len(x)
    n = len(layer.weight)
    num_experts = 1 if tokens_per_expert is None else len(tokens_per_expert)
    if m <= _SMALL_BLOCK_M * num_experts or x.dtype == torch.float32:
        block_m = _SMALL_BLOCK_M
        block_n = 32
        num_warps = 4
    else:
        block_m = 64
        block_n = 128
        num_warps = 8
    if tokens_per_expert is None:
        num_row_tiles = triton.cdiv(m, block_m)
    else:
        num_row_tiles = max_num_tiles(m, num_experts, block_m)
    # When a tile loads a scale for each weight, pipelining the loads would outgrow the shared memory.
    has_scale_per_weight = layer.group_indices is not None or (
        layer.code_type and layer.group_size % _BLOCK_K != 0 and layer.group_size < layer.in_features
    )
    num_column_tiles = triton.cdiv(n, block_n)
    num_splits = 1
    if tokens_per_expert is None:
        num_splits = choose_num_splits(num_row_tiles * num_column_tiles, layer.in_features)
    split_out = x.new_empty(num_splits, m, n, dtype=torch.float32) if num_splits > 1 else None
    _gemm_kernel[num_row_tiles, num_column_tiles, num_splits](
        x_ptr=x,
        x_stride=x.stride(0),
        out_ptr=out,
        out_stride=out.stride(0),
        split_out_ptr=split_out,
        weight_ptr=layer.weight,
        scales_ptr=layer.scales,
        offsets_ptr=layer.offsets,
        table_ptr=layer.table,
        group_indices_ptr=layer.group_indices,
        bias_ptr=layer.bias,
        tokens_per_expert_ptr=tokens_per_expert,
        slots_ptr=slots,
        num_experts=num_experts,
        M=m,
        N=n,
        K=layer.in_features,
        CODE_TYPE=layer.code_type,
        GROUP_SIZE=layer.group_size,
        NUM_GROUPS=0 if layer.scales is None else layer.scales.shape[1],
        ACTIVATION=int(layer.activation),
        ADD=add,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=_BLOCK_K,
        BLOCK_EXPERTS=pad_num_segments(num_experts),
        num_warps=num_warps,
        num_stages=1 if has_scale_per_weight else 3,
    )
    if split_out is not None:
        _run_epilogue(split_out, layer, out, add=add)


def choose_num_splits(num_tiles: int, in_features: int) -> int:
    """Returns the number of programs among which each of `num_tiles` divides K."""
    splits_by_length = in_features // (_MIN_K_BLOCKS_PER_SPLIT * _BLOCK_K)
    return max(min(PROGRAMS_TO_FILL_GPU // max(num_tiles, 1), splits_by_length, _MAX_K_SPLITS), 1)


def _run_epilogue(acc: Tensor, layer: CudaLinear, out: Tensor, *, add: bool) -> None:
    """Launches `_epilogue_kernel` on [num_splits, M, N] sums."""
    num_splits, m, n = acc.shape
    _epilogue_kernel[triton.cdiv(m, _EPILOGUE_BLOCK_M), triton.cdiv(n, _EPILOGUE_BLOCK_N)](
        acc_ptr=acc,
        num_splits=num_splits,
        out_ptr=out,
        out_stride=out.stride(0),
        bias_ptr=layer.bias,
        M=m,
        N=n,
        ACTIVATION=int(layer.activation),
        ADD=add,
        BLOCK_M=_EPILOGUE_BLOCK_M,
        BLOCK_N=_EPILOGUE_BLOCK_N,
    )


def _cublas_gemm(x: Tensor, layer: CudaLinear, out: Tensor, *, add: bool) -> None:
    """Runs a plain layer through cuBLAS, followed by `_epilogue_kernel` for what cuBLAS cannot fuse."""
    weight = layer.weight.T
    if layer.activation != Activation.NONE or (add and layer.bias is not None):
        _run_epilogue((x @ weight)[None], layer, out, add=add)
    elif add:
        out.addmm_(x, weight)
    elif layer.bias is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(layer.bias, x, weight, out=out)
