"""The memory that each stage will come to use, from a checkpoint's config and headers."""

import re

from triptych.checkpoints.checkpoint import StoredTensor
from triptych.core.kv_cache_spec import cdiv
from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.core.sizes import GIB, MIB
from triptych.kernels.cuda.devices import CONTEXT_BYTES
from triptych.models.family import Family

Plan = dict[str, int]
"""Bytes, by purpose."""
KV_CACHE = "--kv-cache-memory-bytes"
DEFAULT_KV_BYTES = 1 * GIB
GPU_SLACK_BYTES = 512 * MIB
"""Left free beside a decoder's peak, for the gaps between buffers and for what a trial step does not meet."""
SAMPLED_AT_ONCE = 64
"""Rows, on a GPU."""
_LEAST_GPU_TOKENS, _LARGEST_GPU_PAGE, _LARGEST_CPU_PAGE = 4096, 256, 64
_PROCESS_BYTES, _CUDA_PROCESS_BYTES = 300 * MIB, 1500 * MIB
"""Python and the libraries."""
_SAMPLING_BYTES = 56
"""For each logit, in the copies that sampling on a GPU makes."""
_TOWER_BUFFERS = 13
"""A row's buffers together, in widths of the tower."""
_FLOATS = ("F32", "BF16", "F16")
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_STAYS_WIDE = re.compile(r"embed|lm_head|proj_out|conv\d|\.(gate|router)\.")


def kv_cache_bytes(family: Family, settings: Settings) -> int:
    """Of one rank. By default, enough for a request as long as --max-model-len; a GPU adds what is spare."""
    token_bytes, length = (
        kv_bytes_per_token(family, settings),
        min(settings.max_model_len or 0, family.context_length),
    )
    least = _LEAST_GPU_TOKENS * token_bytes if settings.is_on_gpu else DEFAULT_KV_BYTES
    return settings.kv_cache_memory_bytes or max(least, length * token_bytes)


def host_plan(stage: str, family: Family, settings: Settings) -> Plan:
    ranks = settings.tensor_parallel_size if stage == DECODER else 1
    plan = {} if settings.is_on_gpu else _model_plan(stage, family, settings)
    if stage == ENCODER and not family.stream_values:
        plan["--encoder-cache-bytes"] = settings.encoder_cache_bytes
    return plan | {"processes": ranks * (_CUDA_PROCESS_BYTES if settings.is_on_gpu else _PROCESS_BYTES)}


def gpu_plan(stage: str, family: Family, settings: Settings) -> Plan:
    """Of the first rank, which needs the most."""
    if not settings.is_on_gpu:
        return {}
    plan = _model_plan(stage, family, settings)
    if stage == DECODER:
        plan = {purpose: size // settings.tensor_parallel_size for purpose, size in plan.items()}
        ends = 2 * family.vocab_size * int(family.text.hidden) * _value_bytes(family, settings)
        plan["weights"] += ends - ends // settings.tensor_parallel_size
        logits = min(settings.token_budget, settings.max_num_seqs, SAMPLED_AT_ONCE) * family.vocab_size
        plan["activations"] += logits * _SAMPLING_BYTES + GPU_SLACK_BYTES
    else:
        # cuBLAS's results are copies, and flash-attn's pages are longer than a window.
        plan["activations"] = 2 * plan["activations"] + GPU_SLACK_BYTES // 2
    return plan | {"CUDA contexts": CONTEXT_BYTES}


def _model_plan(stage: str, family: Family, settings: Settings) -> Plan:
    value_bytes, text = _value_bytes(family, settings), family.text
    if stage == ENCODER:
        rows = max(settings.max_num_encoder_tokens, family.picture_rows)
        page = _LARGEST_GPU_PAGE if settings.is_on_gpu else _LARGEST_CPU_PAGE
        stream = (cdiv(family.stream_rows, page) + 1) * page * family.stream_values
        return {
            "weights": _weight_bytes(family, settings, True),
            "activations": int(rows * _TOWER_BUFFERS * family.tower_width * value_bytes),
            "--max-encoder-streams": int(settings.max_encoder_streams * stream * value_bytes),
        }
    if stage == DECODER:
        ranks, rows = settings.tensor_parallel_size, settings.token_budget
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
            KV_CACHE: ranks * kv_cache_bytes(family, settings),
        }
    return {}


def replicas(family: Family, settings: Settings) -> dict[str, int]:
    return {
        TOKENIZER: 1,
        ENCODER: settings.encoder_replicas if family.media else 0,
        DECODER: settings.decoder_replicas,
    }


def kv_bytes_per_token(family: Family, settings: Settings) -> int:
    spec = family.cache_spec(settings.tensor_parallel_size)
    return spec.values_per_token * (1 if spec.is_fp8 else _value_bytes(family, settings))


def _value_bytes(family: Family, settings: Settings) -> int:
    return 4 if family.dtype(settings) == "float32" else 2


def _plain_sibling(name: str, tensors: dict[str, StoredTensor]) -> StoredTensor | None:
    """A quantised layer that is joined with a plain one is unpacked."""
    *parents, layer, _ = name.split(".")
    names = [".".join([*parents, each, "weight"]) for group in _JOINED if layer in group for each in group]
    siblings = [tensors[each] for each in names if each in tensors and f"{each}.absmax" not in tensors]
    return next((each for each in siblings if each.dtype in _FLOATS), None)


def _weight_bytes(family: Family, settings: Settings, of_tower: bool) -> int:
    def loaded(name: str, tensor: StoredTensor) -> int:
        if (
            name.endswith("weight")
            and tensor.dtype not in _FLOATS
            and (plain := _plain_sibling(name, tensors))
        ):
            return tensor.size * (1 if tensor.dtype == "F8_E4M3" else 2) * plain.size // plain.count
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
        is_converted = settings.is_on_gpu and tensor.dtype in _FLOATS and "embed" not in name
        stays = settings.uses_tuned_kernels and not is_converted
        return tensor.size if stays else values * _value_bytes(family, settings)

    tensors = family.checkpoint.tensors
    own = {name: each for name, each in tensors.items() if name.startswith(family.tower_prefixes) == of_tower}
    # A tied head is a second copy of the table, laid out for products.
    is_tied = f"{family.text.head}.weight" not in tensors
    return sum(loaded(name, each) * (1 + (is_tied and "embed_tokens" in name)) for name, each in own.items())
