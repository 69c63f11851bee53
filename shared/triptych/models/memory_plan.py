"""The memory that each stage will come to use, from a checkpoint's config and headers."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from triptych.checkpoints.checkpoint import StoredTensor
from triptych.core.errors import StartupError
from triptych.core.machine import usable_memory
from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.core.sizes import GIB, MIB, format_size
from triptych.models.family import Family

Plan = dict[str, int]
"""Bytes, by purpose."""
Deployment = Sequence[tuple[Family, Settings]]
DEFAULT_KV_BYTES = 1 * GIB
_PROCESS_BYTES = 300 * MIB
"""Python and the libraries."""
_TOWER_BUFFERS = 13
"""A row's buffers together, in widths of the tower."""
_STAYS_WIDE = re.compile(r"embed|lm_head|proj_out|conv\d|\.(gate|router)\.")


def kv_cache_bytes(family: Family, settings: Settings) -> int:
    """Of one rank. By default, enough for a request as long as --max-model-len."""
    wanted = min(settings.max_model_len or 0, family.context_length) * _token_bytes(family, settings)
    return settings.kv_cache_memory_bytes or max(DEFAULT_KV_BYTES, wanted)


def kv_tokens(family: Family, settings: Settings) -> int:
    return kv_cache_bytes(family, settings) // _token_bytes(family, settings)


def stage_plan(stage: str, family: Family, settings: Settings) -> Plan:
    value_bytes, text = _value_bytes(settings), family.text
    if stage == ENCODER:
        rows = max(settings.max_num_encoder_tokens, family.picture_rows)
        kept = {"--encoder-cache-bytes": settings.encoder_cache_bytes}
        if family.stream_values:
            kept = {
                "--max-encoder-streams": settings.max_encoder_streams * family.stream_values * value_bytes
            }
        activations = rows * _TOWER_BUFFERS * family.tower_width * value_bytes
        return {
            "weights": _weight_bytes(family, settings, True),
            "activations": activations,
            **kept,
            "processes": _PROCESS_BYTES,
        }
    if stage == DECODER:
        ranks, rows = settings.tensor_parallel_size, settings.max_num_batched_tokens
        width = 3 * text.hidden * ranks + 4 * text.heads * text.head_size + text.intermediate
        width += text.experts.chosen * (2 * text.hidden * ranks + text.experts.width) if text.experts else 0
        values = (
            rows * width
            + min(rows, settings.max_num_seqs) * text.vocab_size
            + ranks * text.context_length * text.head_size
        )
        return {
            "weights": _weight_bytes(family, settings, False),
            "activations": int(values) * value_bytes,
            "--kv-cache-memory-bytes": ranks * kv_cache_bytes(family, settings),
            "processes": ranks * _PROCESS_BYTES,
        }
    return {"processes": _PROCESS_BYTES}


def replicas(family: Family, settings: Settings) -> dict[str, int]:
    return {
        TOKENIZER: 1,
        ENCODER: settings.encoder_replicas if family.media else 0,
        DECODER: settings.decoder_replicas,
    }


def require_memory(models: Deployment, only_stage: str | None = None) -> None:
    """Refuses to start what the system would later kill, and says which flags would fit."""

    def needs(**changes: object) -> Counter[str]:
        total: Counter[str] = Counter()
        for family, settings in models:
            family = replace(family, to_fp8=family.to_fp8 or "quantization" in changes)
            settings = replace(settings, **changes)  # type: ignore[arg-type]
            for stage, count in ({only_stage: 1} if only_stage else replicas(family, settings)).items():
                total.update(
                    {name: count * size for name, size in stage_plan(stage, family, settings).items()}
                )
        return total

    if (total := needs()).total() > (available := usable_memory()):
        parts = ", ".join(f"{format_size(size)} for {purpose}" for purpose, size in total.items() if size)
        # A little is left over, since the free memory will not be quite the same at the next try.
        remedy = next(_remedies(models, lambda changes: needs(**changes).total() <= 0.97 * available), None)
        raise StartupError(
            f"not enough memory: {format_size(total.total())} is needed and {format_size(available)} "
            f"is available ({parts}); "
            + (f"it would fit with {remedy}" if remedy else "no flag would make it fit")
        )


def _remedies(models: Deployment, fits: Callable[[dict[str, object]], bool]) -> Iterator[str]:
    """The least drastic first."""
    steps: list[dict[str, object]] = [{}]
    if any(family.stream_values for family, _ in models):
        steps.append({"max_encoder_streams": 1})
    if any(family.media for family, _ in models):
        steps.append(steps[-1] | {"encoder_cache_bytes": 0, "encoder_replicas": 1})
    steps.append(steps[-1] | {"decoder_replicas": 1})
    if not any(family.checkpoint.quantisation or family.to_fp8 for family, _ in models):
        steps.append(steps[-1] | {"quantization": "fp8"})
    for step in steps:
        size = max(kv_cache_bytes(*model) for model in models) // MIB
        while size >= 64 and not fits(step | {"kv_cache_memory_bytes": size * MIB}):
            size = size * 9 // 10
        if size >= 64:
            changed = {
                name: value
                for name, value in step.items()
                if any(getattr(each, name) != value for _, each in models)
            }
            yield " ".join(
                f"--{name.replace('_', '-')} {value}"
                for name, value in (changed | {"kv_cache_memory_bytes": f"{size}MiB"}).items()
            )


def _token_bytes(family: Family, settings: Settings) -> int:
    spec = family.cache_spec(settings.tensor_parallel_size)
    return spec.token_values * (1 if spec.is_fp8 else _value_bytes(settings))


def _value_bytes(settings: Settings) -> int:
    return 4 if settings.compute_dtype == "float32" else 2


def _weight_bytes(family: Family, settings: Settings, of_tower: bool) -> int:
    def loaded(name: str, tensor: StoredTensor) -> int:
        if name.endswith(("qzeros", "scales", "absmax")):
            # A float32 for every group.
            return 4 * tensor.count * (8 if name.endswith("qzeros") else 1)
        if (
            family.to_fp8
            and len(tensor.shape) > 1
            and not _STAYS_WIDE.search(name)
            and settings.uses_tuned_kernels
        ):
            return tensor.count
        values = tensor.count * {"U8": 2, "I32": 8}.get(tensor.dtype, 1)
        return tensor.size if settings.uses_tuned_kernels else values * _value_bytes(settings)

    tensors = family.checkpoint.tensors
    own = {name: each for name, each in tensors.items() if name.startswith(family.tower_prefixes) == of_tower}
    # A tied head is a second copy of the table, laid out for products.
    is_tied = f"{family.text.head}.weight" not in tensors
    return sum(loaded(name, each) * (1 + (is_tied and "embed_tokens" in name)) for name, each in own.items())
