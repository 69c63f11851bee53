"""The kernels of a mixture of experts, which let a captured pass route its tokens without Python.

In order: `SelectExperts`, `SortByExpert`, then `PlanGroupedGemm` and `GroupedGemm` for each projection, and
`SumExperts`. `ExpertAssignment` describes the arrays that they share. Strides count floats.
"""

import math
from typing import NamedTuple

from triptych.kernels.cpu.activations import exp, sigmoid
from triptych.kernels.cpu.gemm import Gemm, run_gemm
from triptych.kernels.cpu.jit import FloatPtr, IntPtr, advance, ceil_div, inlined, kernel, operands_reader
from triptych.kernels.cpu.per_token import token_range
from triptych.kernels.cpu.target import LANES
from triptych.kernels.cpu.vectors import (
    fma,
    keep_first,
    masked_load,
    masked_store,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
)
from triptych.kernels.interface import RENORMALIZATION_EPS

_GEMM_WORDS = len(Gemm._fields)
_M = Gemm._fields.index("m")
_MC = Gemm._fields.index("mc")
_X = Gemm._fields.index("x")
_X_STRIDE = Gemm._fields.index("x_stride")
_OUT = Gemm._fields.index("out")
_OUT_STRIDE = Gemm._fields.index("out_stride")


class SelectExperts(NamedTuple):
    """The operands of routing over logits[num_tokens, num_experts]. A task is TOKENS_PER_TASK tokens."""

    logits: FloatPtr
    logits_stride: int
    num_tokens: int
    num_experts: int
    top_k: int
    is_sigmoid: int
    num_groups: int
    topk_groups: int
    renormalize: int
    has_correction_bias: int
    correction_bias: FloatPtr
    expert_scales: FloatPtr
    topk_ids: IntPtr
    topk_weights: FloatPtr


class SortByExpert(NamedTuple):
    """The operands of a stable counting sort of `topk_ids`, which is one task."""

    topk_ids: IntPtr
    num_rows: int
    top_k: int
    num_experts: int
    topk_rows: IntPtr
    token_indices: IntPtr
    tokens_per_expert: IntPtr


class PlanGroupedGemm(NamedTuple):
    """The operands of the one task that points each expert's `Gemm` at its rows of `x` and `out`."""

    gemms: IntPtr
    """[num_experts] The words of each expert's `Gemm`."""
    first_tasks: IntPtr
    """[num_experts + 1] Receives each expert's first task, followed by the number of all tasks."""
    num_experts: int
    tasks_per_row_block: int
    tokens_per_expert: IntPtr
    mc: int
    x_address: int
    x_stride: int
    out_address: int
    out_stride: int


class GroupedGemm(NamedTuple):
    """The operands of the GEMMs that `PlanGroupedGemm` has prepared.

    The command has as many tasks as any routing could need, and those beyond the plan do nothing.
    """

    gemms: IntPtr
    first_tasks: IntPtr
    num_experts: int


class SumExperts(NamedTuple):
    """The operands of each token's weighted sum of its rows. A task is TOKENS_PER_TASK tokens."""

    rows: FloatPtr
    row_stride: int
    topk_rows: IntPtr
    topk_weights: FloatPtr
    num_tokens: int
    top_k: int
    width: int
    add: int
    out: FloatPtr
    out_stride: int


_read_select_experts = operands_reader(SelectExperts)
_read_sort_by_expert = operands_reader(SortByExpert)
_read_plan_grouped_gemm = operands_reader(PlanGroupedGemm)
_read_grouped_gemm = operands_reader(GroupedGemm)
_read_sum_experts = operands_reader(SumExperts)


def select_scratch_floats(num_experts: int) -> int:
    """Returns the scratch floats of a `SelectExperts`: scores, scores to choose by, and groups' scores."""
    return 3 * num_experts


@inlined
def _softmax(logits: FloatPtr, count: int, out: FloatPtr) -> None:
    largest = splat(-math.inf)
    for index in range(0, count, LANES):
        largest = maximum(largest, keep_first(masked_load(logits, index, count), count - index, -math.inf))
    largest = reduce_max(largest)
    total = splat(0.0)
    for index in range(0, count, LANES):
        exponentials = keep_first(exp(masked_load(logits, index, count) - largest), count - index, 0.0)
        masked_store(out, index, count, exponentials)
        total = total + exponentials
    total = reduce_sum(total)
    for index in range(0, count, LANES):
        masked_store(out, index, count, masked_load(out, index, count) / total)


@kernel
def _argmax(values: FloatPtr, count: int) -> int:
    """Returns the index of the first largest value. It is below `count` even if the values are NaN."""
    best = 0
    largest = values[0]
    for index in range(1, count):
        if values[index] > largest:
            best = index
            largest = values[index]
    return best


@inlined
def _keep_best_groups(op: SelectExperts, scores: FloatPtr, group_scores: FloatPtr) -> None:
    """Sets one token's scores to -inf outside its best groups."""
    group_size = op.num_experts // op.num_groups
    for group in range(op.num_groups):
        members = advance(scores, group * group_size)
        best = _argmax(members, group_size)
        best_score = members[best]
        group_scores[group] = best_score
        if op.has_correction_bias and group_size > 1:
            members[best] = -math.inf
            group_scores[group] += members[_argmax(members, group_size)]
            members[best] = best_score
    # A chosen group is marked by -inf.
    for _ in range(op.topk_groups):
        group_scores[_argmax(group_scores, op.num_groups)] = -math.inf
    for expert in range(op.num_experts):
        if group_scores[expert // group_size] != -math.inf:
            scores[expert] = -math.inf


@kernel
def run_select_experts(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `SelectExperts`."""
    op = _read_select_experts(operands)
    count = op.num_experts
    scores = scratch
    choice_scores = advance(scratch, count)
    start, end = token_range(task, op.num_tokens)
    for token in range(start, end):
        logits = advance(op.logits, token * op.logits_stride)
        if op.is_sigmoid:
            for index in range(0, count, LANES):
                masked_store(scores, index, count, sigmoid(masked_load(logits, index, count)))
        else:
            _softmax(logits, count, scores)
        for index in range(0, count, LANES):
            bias = masked_load(op.correction_bias, index, count) if op.has_correction_bias else splat(0.0)
            masked_store(choice_scores, index, count, masked_load(scores, index, count) + bias)
        if op.topk_groups < op.num_groups:
            _keep_best_groups(op, choice_scores, advance(scratch, 2 * count))

        ids = advance(op.topk_ids, token * op.top_k)
        total = RENORMALIZATION_EPS
        for rank in range(op.top_k):
            expert = _argmax(choice_scores, count)
            choice_scores[expert] = -math.inf
            ids[rank] = expert
            total += scores[expert]
        divisor = total if op.renormalize else 1.0
        weights = advance(op.topk_weights, token * op.top_k)
        for rank in range(op.top_k):
            weights[rank] = scores[ids[rank]] / divisor * op.expert_scales[ids[rank]]


@kernel
def run_sort_by_expert(operands: IntPtr) -> None:
    """Computes a `SortByExpert`."""
    op = _read_sort_by_expert(operands)
    counts = op.tokens_per_expert
    for expert in range(op.num_experts):
        counts[expert] = 0
    # Until the last loop, `topk_rows` holds a row's place among its own expert's.
    for index in range(op.num_rows):
        op.topk_rows[index] = counts[op.topk_ids[index]]
        counts[op.topk_ids[index]] += 1
    # For that loop alone, `counts` holds the end of each expert's rows.
    for expert in range(1, op.num_experts):
        counts[expert] += counts[expert - 1]
    for index in range(op.num_rows):
        expert = op.topk_ids[index]
        if expert:
            op.topk_rows[index] += counts[expert - 1]
        op.token_indices[op.topk_rows[index]] = index // op.top_k
    for expert in range(op.num_experts - 1, 0, -1):
        counts[expert] -= counts[expert - 1]


@kernel
def run_plan_grouped_gemm(operands: IntPtr) -> None:
    """Computes a `PlanGroupedGemm`."""
    op = _read_plan_grouped_gemm(operands)
    row = 0
    op.first_tasks[0] = 0
    for expert in range(op.num_experts):
        num_rows = op.tokens_per_expert[expert]
        op.first_tasks[expert + 1] = op.first_tasks[expert]
        if num_rows:
            op.first_tasks[expert + 1] += ceil_div(num_rows, op.mc) * op.tasks_per_row_block
            gemm = advance(op.gemms, expert * _GEMM_WORDS)
            gemm[_M] = num_rows
            gemm[_MC] = op.mc
            gemm[_X] = op.x_address + 4 * row * op.x_stride
            gemm[_X_STRIDE] = op.x_stride
            gemm[_OUT] = op.out_address + 4 * row * op.out_stride
            gemm[_OUT_STRIDE] = op.out_stride
            row += num_rows


@kernel
def run_grouped_gemm(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `GroupedGemm`."""
    op = _read_grouped_gemm(operands)
    if task >= op.first_tasks[op.num_experts]:
        return
    # A binary search for the last expert whose first task is not after this one.
    expert = 0
    end = op.num_experts
    while end - expert > 1:
        middle = (expert + end) // 2
        if op.first_tasks[middle] <= task:
            expert = middle
        else:
            end = middle
    run_gemm(advance(op.gemms, expert * _GEMM_WORDS), task - op.first_tasks[expert], scratch)


@kernel
def run_sum_experts(operands: IntPtr, task: int) -> None:
    """Computes one task of a `SumExperts`. The best expert is added first, whatever the batch."""
    op = _read_sum_experts(operands)
    start, end = token_range(task, op.num_tokens)
    for token in range(start, end):
        out = advance(op.out, token * op.out_stride)
        for column in range(0, op.width, LANES):
            total = masked_load(out, column, op.width) if op.add else splat(0.0)
            for index in range(token * op.top_k, (token + 1) * op.top_k):
                row = advance(op.rows, op.topk_rows[index] * op.row_stride)
                total = fma(masked_load(row, column, op.width), splat(op.topk_weights[index]), total)
            masked_store(out, column, op.width, total)
