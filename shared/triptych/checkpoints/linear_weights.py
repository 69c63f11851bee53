"""Reads a linear layer's weight, or one rank's shard of it, in whichever format it is stored."""

from triptych.checkpoints.formats.awq import read_awq
from triptych.checkpoints.formats.bitsandbytes import read_bitsandbytes
from triptych.checkpoints.formats.compressed_tensors import IntegerParameter, has_integer_parameter
from triptych.checkpoints.formats.fp8 import FP8, read_fp8
from triptych.checkpoints.formats.gptq import read_gptq
from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import WeightReader
from triptych.kernels.quantization import Weight


def read_weight(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads a shard of the weight of the linear layer named `layer`.

    The format is detected from the layer's own tensors, so a checkpoint may mix formats, and a layer that its
    quantizer ignored is simply read as it is.
    """
    if reader.has(f"{layer}.qweight"):
        method = reader.checkpoint.quantization_config.get("quant_method")
        # The two formats name their tensors alike, but only GPTQ has `g_idx`.
        is_gptq = method == "gptq" or reader.has(f"{layer}.g_idx")
        return read_gptq(reader, layer, shard) if is_gptq else read_awq(reader, layer, shard)
    shape = (shard.out_features, shard.in_features)
    if has_integer_parameter(reader, f"{layer}.weight"):
        return IntegerParameter.read(reader, f"{layer}.weight", shape).shard(shard)
    if reader.has(f"{layer}.weight.absmax"):
        return read_bitsandbytes(reader, f"{layer}.weight", shard)
    stored = reader.checkpoint.tensors.get(f"{layer}.weight")
    if stored and stored.dtype in FP8:
        return read_fp8(reader, layer, shard)
    weight = reader.read(f"{layer}.weight", shape)
    return weight[shard.rows, shard.columns]
