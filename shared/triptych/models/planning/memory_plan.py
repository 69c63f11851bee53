"""Estimates the memory that each stage will use, from a checkpoint's config and safetensors headers."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from triptych.core.kv_cache_spec import cdiv
from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.core.sizes import MIB, format_size
from triptych.kernels.cuda.devices import CONTEXT_BYTES
from triptych.models.family import Family, StreamingTowerSpec, TowerSpec, VariableLengthTowerSpec
from triptych.models.planning.kv_cache_memory import cached_bytes_per_token, kv_cache_bytes, max_block_size
from triptych.models.planning.weight_memory import element_size, per_layer_table_bytes, weight_bytes
from triptych.models.specs import (
    AttentionSpec,
    FeedForwardSpec,
    GatedDeltaNetSpec,
    LayerSpec,
    MLASpec,
    MLPSpec,
    ParallelMoESpec,
)

Plan = dict[str, int]
"""Bytes of memory, by the purpose or flag that `triptych check` shows for them."""

KV_CACHE = "--kv-cache-memory-bytes"
MAPPED_FILES = "mapped files"
"""Pages of libraries, which count as resident but which processes share. A start does not insist on them."""
EMBEDDING_BYTES = 128 * MIB
"""A decoder's room for media embeddings. Beside a large KV cache there is up to eight times as much."""
GPU_SLACK_BYTES = 512 * MIB
"""GPU memory left free beside a decoder's peak, for fragmentation and for what the profile run misses."""
SAMPLER_BATCH_SIZE = 64
"""The most rows of logits that are sampled or scored at once on a GPU."""

_PROCESS_BYTES = 300 * MIB
"""The memory of Python, torch and the kernels in an encoder or a decoder."""
_TOKENIZER_PROCESS_BYTES = 140 * MIB
_BYTES_PER_VOCABULARY_BYTE = 15
"""What a loaded tokenizer takes for each byte of its file."""
_BYTES_PER_UNIGRAM_TOKEN = 2200
"""What a Unigram tokenizer takes for each token instead, since it builds a trie."""
_ENCODER_MAPPED_BYTES = 100 * MIB
_AUDIO_MAPPED_BYTES = 280 * MIB
"""What torch and the speech detector add to a tokenizer."""
_TRANSFORMERS_BYTES = 200 * MIB
"""What transformers' model code, and its dry runs, add to each process of a model that falls back."""
_GATEWAY_PROCESS_BYTES = 80 * MIB
_CUDA_PROCESS_BYTES = 1500 * MIB
_SAMPLING_BYTES_PER_LOGIT = 56
"""The size of all the copies that sampling on a GPU makes of one logit."""
_TOWER_BUFFERS_PER_TOKEN = 15
"""The size of a tower's activation buffers for one token, in hidden sizes, with a suspended pass."""
_CHUNKED_TOWER_BUFFERS_PER_TOKEN = 12
"""The same for a variable-length tower on a CPU, which keeps only hidden states, queries, keys and values
for all tokens. A pass of Qwen2.5-VL's measures 5 to 6, and those that overtake it together hold less."""


def format_parts(plan: Plan) -> str:
    """Lists a plan's parts, as in "1 GiB for weights, 300 MiB for processes"."""
    return ", ".join(f"{format_size(size)} for {purpose}" for purpose, size in plan.items() if size)


def replicas(family: Family, settings: Settings) -> dict[str, int]:
    """The number of processes that `triptych serve` starts for each stage of a model."""
    return {
        TOKENIZER: 1,
        ENCODER: settings.encoder_replicas if family.towers else 0,
        DECODER: settings.decoder_replicas if family.has_decoder else 0,
    }


def max_embedding_tokens(num_cache_tokens: int, bytes_per_token: int) -> int:
    """A decoder's budget for media embeddings, in tokens, beside a KV cache of `num_cache_tokens`."""
    min_tokens = EMBEDDING_BYTES // bytes_per_token
    return min(max(min_tokens, num_cache_tokens), 8 * min_tokens)


def tower_activation_bytes(family: Family, settings: Settings, tower: TowerSpec, seq_len: int) -> int:
    """The activations of a tower whose longest sequence has `seq_len` tokens, with its suspended passes."""
    num_tokens = max(settings.max_num_encoder_tokens, seq_len)
    is_chunked = isinstance(tower, VariableLengthTowerSpec) and not settings.is_on_gpu
    num_buffers = _CHUNKED_TOWER_BUFFERS_PER_TOKEN if is_chunked else _TOWER_BUFFERS_PER_TOKEN
    num_elements = num_tokens * num_buffers * tower.hidden_size + tower.num_mask_elements
    return int(num_elements * element_size(family, settings))


def gateway_plan() -> Plan:
    """The main memory of the gateway, which imports neither torch nor transformers."""
    return {"processes": _GATEWAY_PROCESS_BYTES}


def host_plan(stage: str, family: Family, settings: Settings) -> Plan:
    """The main memory of one replica of a stage, with all its ranks."""
    plan = {} if settings.is_on_gpu else _model_plan(stage, family, settings)
    has_cached_tower = any(not isinstance(tower, StreamingTowerSpec) for tower in family.towers)
    if stage == ENCODER and has_cached_tower:
        plan["--encoder-cache-bytes"] = settings.encoder_cache_bytes
    num_processes = settings.tensor_parallel_size if stage == DECODER else 1
    if stage == TOKENIZER:
        plan["processes"] = _TOKENIZER_PROCESS_BYTES
        plan["the vocabulary"] = _vocabulary_bytes(family.checkpoint.folder, family.vocab_size)
        plan[MAPPED_FILES] = _AUDIO_MAPPED_BYTES if "audio" in family.modalities else 0
    elif settings.is_on_gpu:
        plan["processes"] = num_processes * _CUDA_PROCESS_BYTES
    else:
        plan["processes"] = num_processes * _PROCESS_BYTES
        plan[MAPPED_FILES] = _ENCODER_MAPPED_BYTES if stage == ENCODER else 0
    if family.is_fallback:
        plan["processes"] += num_processes * _TRANSFORMERS_BYTES
    return plan


@functools.lru_cache(maxsize=64)
def _vocabulary_bytes(folder: Path, vocab_size: int) -> int:
    """The memory of a checkpoint's loaded tokenizer."""
    for path in (folder / "tokenizer.json", folder / "tekken.json"):
        if path.exists() and not re.search(rb'"type": ?"Unigram"', path.read_bytes()):
            return _BYTES_PER_VOCABULARY_BYTE * path.stat().st_size
    return _BYTES_PER_UNIGRAM_TOKEN * vocab_size


def gpu_plan(stage: str, family: Family, settings: Settings) -> Plan:
    """The GPU memory of a stage's first rank, which needs the most."""
    if not settings.is_on_gpu:
        return {}
    plan = _model_plan(stage, family, settings)
    if stage == DECODER:
        tp_size = settings.tensor_parallel_size
        plan = {purpose: size // tp_size for purpose, size in plan.items()}
        # The embeddings and the head are not sharded.
        table_elements = family.vocab_size * int(family.language_model.hidden_size)
        num_tables = 1 + family.checkpoint.has_weight(family.language_model.lm_head_name)
        unsharded_bytes = num_tables * table_elements * element_size(family, settings)
        plan["weights"] += unsharded_bytes - unsharded_bytes // tp_size
        plan["weights"] += per_layer_table_bytes(family)
        num_sampled = min(settings.token_budget, settings.max_num_seqs, SAMPLER_BATCH_SIZE)
        plan["activations"] += num_sampled * family.vocab_size * _SAMPLING_BYTES_PER_LOGIT + GPU_SLACK_BYTES
    else:
        # cuBLAS's results are copies, and flash-attn's blocks are longer than an attention window.
        plan["activations"] = 2 * plan["activations"] + GPU_SLACK_BYTES // 2
    plan["CUDA contexts"] = CONTEXT_BYTES
    return plan


def _model_plan(stage: str, family: Family, settings: Settings) -> Plan:
    """The memory of a stage's weights, activations and caches, on whichever device it uses."""
    if stage == ENCODER:
        return _encoder_plan(family, settings)
    if stage == DECODER:
        return _decoder_plan(family, settings)
    return {}


def _encoder_plan(family: Family, settings: Settings) -> Plan:
    block_size = max_block_size(settings)
    plan = {"weights": 0, "activations": 0, "--max-encoder-streams": 0}
    for tower in family.towers:
        plan["weights"] += weight_bytes(family, settings, tower)
        plan["activations"] += tower_activation_bytes(family, settings, tower, tower.max_sequence_length)
        if isinstance(tower, StreamingTowerSpec):
            tokens_per_stream = (cdiv(tower.max_cached_tokens, block_size) + 1) * block_size
            token_bytes = cached_bytes_per_token(tower.kv_cache_spec, family, settings)
            bytes_per_stream = tokens_per_stream * token_bytes
            plan["--max-encoder-streams"] += int(settings.max_encoder_streams * bytes_per_stream)
    return plan


def _decoder_plan(family: Family, settings: Settings) -> Plan:
    spec = family.language_model
    tp_size = settings.tensor_parallel_size
    elements_per_token = _activations_per_token(spec.layers, spec.hidden_size * tp_size)
    # Every rank holds a step's further feature sets, and its per-layer inputs with their projection.
    elements_per_token += tp_size * (spec.media_width - spec.hidden_size)
    elements_per_token += tp_size * 2 * len(spec.layers) * spec.per_layer_input_size
    max_step_tokens = family.max_step_tokens(settings)
    layer_elements = max_step_tokens * elements_per_token
    logit_elements = min(settings.token_budget, settings.max_num_seqs) * spec.vocab_size
    rope_elements = tp_size * sum(
        rope.rotary_dim * (max_step_tokens if rope.mrope_section else spec.max_position_embeddings)
        for rope in spec.ropes
    )
    return {
        "weights": weight_bytes(family, settings, None),
        "activations": int(layer_elements + logit_elements + rope_elements) * element_size(family, settings),
        KV_CACHE: tp_size * kv_cache_bytes(family, settings),
    }


def _activations_per_token(layers: Sequence[LayerSpec], hidden_elements: int) -> int:
    """The elements of one token in all buffers. `hidden_elements` is one hidden state on every rank."""
    # Layers share a buffer only if they need the same width.
    mixer_elements = sum({_mixer_activations(layer.mixer) for layer in layers})
    mlp_elements = sum({_feed_forward_activations(layer.mlp, hidden_elements) for layer in layers})
    return 3 * hidden_elements + mixer_elements + mlp_elements


def _mixer_activations(spec: AttentionSpec | MLASpec | GatedDeltaNetSpec) -> int:
    """The elements of one token in a mixer's buffers, over all ranks."""
    if isinstance(spec, GatedDeltaNetSpec):
        return 2 * (spec.conv_dim + spec.num_value_heads * (spec.value_head_dim + 1))
    head_dim = spec.qk_nope_head_dim if isinstance(spec, MLASpec) else spec.head_dim
    return 4 * spec.num_heads * head_dim


def _feed_forward_activations(spec: FeedForwardSpec, hidden_elements: int) -> int:
    """The elements of one token in a feed-forward part's buffers, over all ranks."""
    if isinstance(spec, MLPSpec):
        return spec.intermediate_size
    if isinstance(spec, ParallelMoESpec):
        moe_elements = _feed_forward_activations(spec.moe, hidden_elements)
        return spec.mlp.intermediate_size + moe_elements + 2 * hidden_elements
    num_elements = spec.num_experts + spec.top_k * (2 * hidden_elements + spec.intermediate_size)
    if spec.shared_experts:
        num_elements += spec.shared_experts.intermediate_size + hidden_elements
    return num_elements
