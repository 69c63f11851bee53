"""Reads experts that a checkpoint stores as two 3-D tensors, in either orientation, plain or quantized."""

from dataclasses import dataclass

from torch import Tensor

from triptych.checkpoints.formats.compressed_tensors import IntegerParameter, has_integer_parameter
from triptych.checkpoints.formats.fp8 import FP8, fp8_block_shape, shard_fp8
from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import WeightReader
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.quantization import Weight


def are_transposed(reader: WeightReader, gate_up_name: str, down_name: str, hidden_size: int) -> bool:
    """Whether a layer's two tensors are [num_experts, in_features, out_features], as Qwen3-VL's are.

    Either one may be square, but never both, so together they always tell.
    """
    gate_up = reader.checkpoint.tensors.get(gate_up_name)
    down = reader.checkpoint.tensors.get(down_name)
    if gate_up is None or down is None:
        return False
    return gate_up.shape[1:2] == (hidden_size,) and down.shape[2:] == (hidden_size,)


@dataclass(frozen=True)
class IntegerExperts:
    """Works as `FusedExperts` does, for compressed-tensors' `gate_up_proj_packed` and its like."""

    parameter: IntegerParameter
    out_features: int
    in_features: int

    def shard(self, expert: int, rows: slice, columns: slice) -> Weight:
        return self.parameter.shard(Shard(self.out_features, self.in_features, rows, columns), expert)


@dataclass(frozen=True)
class FusedExperts:
    """One projection of all the experts of a layer, mapped from its file."""

    weights: Tensor
    """[num_experts, out_features, in_features]"""
    block_scales: Tensor | None = None
    """For FP8 weights, [num_experts, num_row_blocks, num_column_blocks]."""
    block_shape: tuple[int, int] = (1, 1)
    """The rows and columns that share a scale."""

    @classmethod
    def read(
        cls, reader: WeightReader, name: str, shape: tuple[int, int, int], is_transposed: bool
    ) -> "FusedExperts | IntegerExperts":
        """Reads the tensor `name`. `shape` is that of `weights`, however the tensor is stored."""

        def read_matrices(name: str, rows: int, columns: int, *dtypes: tuple[str, ...]) -> Tensor:
            if is_transposed:
                return reader.read(name, (num_experts, columns, rows), *dtypes).transpose(1, 2)
            return reader.read(name, (num_experts, rows, columns), *dtypes)

        num_experts, out_features, in_features = shape
        if has_integer_parameter(reader, name):
            return IntegerExperts(IntegerParameter.read(reader, name, shape), out_features, in_features)
        stored = reader.checkpoint.tensors.get(name)
        if stored is None or stored.dtype not in FP8:
            return cls(read_matrices(name, out_features, in_features))
        block_rows, block_columns = fp8_block_shape(reader.checkpoint.quantization_config)
        weights = read_matrices(name, out_features, in_features, FP8)
        block_scales = read_matrices(
            f"{name}_scale_inv", cdiv(out_features, block_rows), cdiv(in_features, block_columns)
        )
        return cls(weights, None if reader.is_dry_run else block_scales, (block_rows, block_columns))

    def shard(self, expert: int, rows: slice, columns: slice) -> Weight:
        """Returns a part of one expert's matrix."""
        weight = self.weights[expert]
        if self.block_scales is None:
            return weight[rows, columns]
        shard = Shard(weight.shape[0], weight.shape[1], rows, columns)
        return shard_fp8(weight, self.block_scales[expert], self.block_shape, shard)
