"""The memory that a stage will come to use, worked out from the checkpoint's headers before it loads."""

from triptych.core.settings import Settings
from triptych.models.family import Family


def _weight_bytes(family: Family, settings: Settings, *, tower: bool) -> int:
    tensors = [
        tensor
        for name, tensor in family.checkpoint.tensors.items()
        if name.startswith(family.tower_prefixes) == tower
    ]
    if settings.uses_tuned_kernels:
        return sum(tensor.size for tensor in tensors)
    return sum(tensor.count for tensor in tensors) * _value_bytes(settings)


def _value_bytes(settings: Settings) -> int:
    return 4 if settings.compute_dtype == "float32" else 2


def encoder_footprint(family: Family, settings: Settings) -> dict[str, int]:
    weights = {"tower weights": _weight_bytes(family, settings, tower=True)}
    if family.stream_values:
        values = settings.max_encoder_streams * family.stream_values
        return weights | {"--max-encoder-streams": values * _value_bytes(settings)}
    return weights | {"--encoder-cache-bytes": settings.encoder_cache_bytes if family.media else 0}


def decoder_footprint(family: Family, settings: Settings) -> dict[str, int]:
    return {
        "language model weights": _weight_bytes(family, settings, tower=False),
        "--kv-cache-memory-bytes": settings.kv_cache_memory_bytes,
    }
