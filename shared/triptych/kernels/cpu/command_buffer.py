"""A recorded list of kernel calls, which the thread pool runs without returning to Python.

Each command is COMMAND_WORDS int64 words: [opcode, num_tasks, operands...]. A command with no tasks marks
the end of the buffer.
"""

from typing import Any, get_args

import numpy as np

from triptych.kernels.cpu.attention import Attention, run_attention
from triptych.kernels.cpu.bfloat16_inputs import RoundInputs, run_round_inputs
from triptych.kernels.cpu.delta_net import CausalConv1d, DeltaRule, run_causal_conv1d, run_delta_rule
from triptych.kernels.cpu.elementwise import Elementwise, run_elementwise
from triptych.kernels.cpu.embedding import Embedding, run_embedding
from triptych.kernels.cpu.experts import (
    GroupedGemm,
    PlanGroupedGemm,
    SelectExperts,
    SortByExpert,
    SumExperts,
    run_grouped_gemm,
    run_plan_grouped_gemm,
    run_select_experts,
    run_sort_by_expert,
    run_sum_experts,
)
from triptych.kernels.cpu.gemm import Gemm, run_gemm
from triptych.kernels.cpu.jit import FloatPtr, IntPtr, advance, standalone
from triptych.kernels.cpu.kv_cache import KVCacheWrite, run_kv_cache_write
from triptych.kernels.cpu.pack_weights import CompressWeight, PackWeight, run_compress_weight, run_pack_weight
from triptych.kernels.cpu.per_token import (
    IndexSelect,
    Normalization,
    RotaryEmbedding,
    run_index_select,
    run_normalization,
    run_rotary_embedding,
)
from triptych.kernels.cpu.quantize_inputs import QuantizeInputs, run_quantize_inputs
from triptych.kernels.cpu.quantize_weights import QuantizeWeight, run_quantize_weight

Operation = (
    Gemm
    | Attention
    | KVCacheWrite
    | Normalization
    | RotaryEmbedding
    | IndexSelect
    | Elementwise
    | CausalConv1d
    | DeltaRule
    | SelectExperts
    | SortByExpert
    | PlanGroupedGemm
    | GroupedGemm
    | SumExperts
    | Embedding
    | RoundInputs
    | QuantizeInputs
    | QuantizeWeight
    | PackWeight
    | CompressWeight
)
_OPERATIONS = get_args(Operation)
"""The operations, indexed by opcode."""
_GEMM = _OPERATIONS.index(Gemm)
_ATTENTION = _OPERATIONS.index(Attention)
_KV_CACHE_WRITE = _OPERATIONS.index(KVCacheWrite)
_NORMALIZATION = _OPERATIONS.index(Normalization)
_ROTARY_EMBEDDING = _OPERATIONS.index(RotaryEmbedding)
_INDEX_SELECT = _OPERATIONS.index(IndexSelect)
_ELEMENTWISE = _OPERATIONS.index(Elementwise)
_CAUSAL_CONV1D = _OPERATIONS.index(CausalConv1d)
_DELTA_RULE = _OPERATIONS.index(DeltaRule)
_SELECT_EXPERTS = _OPERATIONS.index(SelectExperts)
_SORT_BY_EXPERT = _OPERATIONS.index(SortByExpert)
_PLAN_GROUPED_GEMM = _OPERATIONS.index(PlanGroupedGemm)
_GROUPED_GEMM = _OPERATIONS.index(GroupedGemm)
_SUM_EXPERTS = _OPERATIONS.index(SumExperts)
_EMBEDDING = _OPERATIONS.index(Embedding)
_ROUND_INPUTS = _OPERATIONS.index(RoundInputs)
_QUANTIZE_INPUTS = _OPERATIONS.index(QuantizeInputs)
_QUANTIZE_WEIGHT = _OPERATIONS.index(QuantizeWeight)
_PACK_WEIGHT = _OPERATIONS.index(PackWeight)
_COMPRESS_WEIGHT = _OPERATIONS.index(CompressWeight)

# The indices of a command's words.
_OPCODE = 0
NUM_TASKS = 1
_OPERANDS = 2
COMMAND_WORDS = _OPERANDS + max(len(operation._fields) for operation in _OPERATIONS)


class CommandBuffer:
    """A list of commands, which is filled with `append` and closed with `finalize` before it runs."""

    def __init__(self) -> None:
        self.scratch_floats = 0
        """The number of floats of scratch memory that each thread needs to run the buffer."""
        self.address = 0
        """The address of the first command, once the buffer is finalized."""
        self._words: list[int] = []
        self._keep_alive: list[Any] = []

    def append(self, operation: Operation, num_tasks: int, keep_alive: Any, scratch_floats: int = 0) -> None:
        """Adds a command. `keep_alive` holds the tensors that the operation's pointers point into."""
        if not num_tasks:
            return
        command = [_OPERATIONS.index(type(operation)), num_tasks, *operation]
        self._words += command + [0] * (COMMAND_WORDS - len(command))
        self._keep_alive.append(keep_alive)
        self.scratch_floats = max(self.scratch_floats, scratch_floats)

    def finalize(self) -> None:
        """Adds the end marker, and moves the commands into native memory at `address`."""
        commands = np.array(self._words + [0] * COMMAND_WORDS, np.int64)
        self._keep_alive.append(commands)
        self._words.clear()
        self.address = commands.ctypes.data


@standalone
def run_task(command: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a command, with the calling thread's scratch memory."""
    opcode = command[_OPCODE]
    operands = advance(command, _OPERANDS)
    if opcode == _GEMM:
        run_gemm(operands, task, scratch)
    elif opcode == _ATTENTION:
        run_attention(operands, task, scratch)
    elif opcode == _KV_CACHE_WRITE:
        run_kv_cache_write(operands, task)
    elif opcode == _NORMALIZATION:
        run_normalization(operands, task)
    elif opcode == _ROTARY_EMBEDDING:
        run_rotary_embedding(operands, task)
    elif opcode == _INDEX_SELECT:
        run_index_select(operands, task)
    elif opcode == _ELEMENTWISE:
        run_elementwise(operands, task)
    elif opcode == _CAUSAL_CONV1D:
        run_causal_conv1d(operands, task, scratch)
    elif opcode == _DELTA_RULE:
        run_delta_rule(operands, task, scratch)
    elif opcode == _SELECT_EXPERTS:
        run_select_experts(operands, task, scratch)
    elif opcode == _SORT_BY_EXPERT:
        run_sort_by_expert(operands)
    elif opcode == _PLAN_GROUPED_GEMM:
        run_plan_grouped_gemm(operands)
    elif opcode == _GROUPED_GEMM:
        run_grouped_gemm(operands, task, scratch)
    elif opcode == _SUM_EXPERTS:
        run_sum_experts(operands, task)
    elif opcode == _EMBEDDING:
        run_embedding(operands, task, scratch)
    elif opcode == _ROUND_INPUTS:
        run_round_inputs(operands, task)
    elif opcode == _QUANTIZE_INPUTS:
        run_quantize_inputs(operands, task, scratch)
    elif opcode == _QUANTIZE_WEIGHT:
        run_quantize_weight(operands, task, scratch)
    elif opcode == _PACK_WEIGHT:
        run_pack_weight(operands, task)
    elif opcode == _COMPRESS_WEIGHT:
        run_compress_weight(operands, task, scratch)
