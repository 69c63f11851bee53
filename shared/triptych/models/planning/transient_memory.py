"""Estimates the memory that large requests take for a while, on top of each process's `memory_plan`.

Every figure is an upper bound that follows from a limit or a flag. Few workloads reach them all at once, so
a deployment whose peak would not fit is warned about, and not refused.
"""

import bisect
import functools
import sys
from dataclasses import dataclass

from triptych.core.limits import (
    ENCODER_INPUT_BUDGET_BYTES,
    MAX_POOLING_TOKENS,
    MAX_PROMPT_AUDIO_SAMPLES,
    MAX_TEXT_BYTES,
    MAX_TOKENIZE_LENGTH,
    MAX_TOWER_INPUT_BYTES,
    MEDIA_POOL_BUDGET_BYTES,
    PARSED_MEDIA_CACHE_BYTES,
    RASTER_CACHE_BYTES,
    audio_preprocess_bytes,
    max_bytes_per_image,
)
from triptych.core.settings import DECODER, ENCODER, INTEGER_BITS, TOKENIZER, Settings
from triptych.core.sizes import MIB
from triptych.models.family import Family, StreamingTowerSpec, TowerSpec, VariableLengthTowerSpec
from triptych.models.planning.kv_cache_memory import kv_bytes_per_request, kv_bytes_per_token, kv_cache_bytes
from triptych.models.planning.memory_plan import max_embedding_tokens, tower_activation_bytes
from triptych.models.planning.weight_memory import element_size, is_token_table, per_layer_table_bytes

_ENCODER_INPUT_BYTES = ENCODER_INPUT_BUDGET_BYTES + MAX_TOWER_INPUT_BYTES
_LIBRARY_BYTES = 450 * MIB
"""Mapped library files, which processes share, and what the compiler or a tokenizer leaves on the heap."""
_EMBEDDING_FLAGS = ("--max-model-len", "--limit-mm-per-prompt")
_COPIES_OF_HELD_REQUEST = 3
"""Its message, that message serialized, and either gRPC's buffer or the files that its base64 decodes to."""
_COPIES_WHILE_READING = 4
"""The body, its parsed strings and their copies. Text with an emoji takes four bytes a character."""
_TOKENIZING_BYTES_PER_TOKEN = 400
_TOKENIZING_BYTES_PER_CHAR = 64
_MAX_CHARS_PER_TOKEN = 128
_BYTES_PER_POOLED_TOKEN = 40
"""A Python integer and its place in a tuple."""


@dataclass(frozen=True)
class Transient:
    """The most main memory that one process holds at once for one purpose, while requests need it."""

    purpose: str
    num_bytes: int
    flags: tuple[str, ...] = ()
    """The flags that lower it."""


def gateway_transients(settings: Settings) -> list[Transient]:
    """The transient memory of the gateway."""
    return [_request_bodies(settings)]


def stage_transients(stage: str, family: Family, settings: Settings) -> list[Transient]:
    """The transient memory of one replica of a stage."""
    planners = {TOKENIZER: _tokenizer_transients, ENCODER: _encoder_transients, DECODER: _decoder_transients}
    return [*planners[stage](family, settings), Transient("libraries", _LIBRARY_BYTES)]


def _request_bodies(settings: Settings) -> Transient:
    """The requests that a gateway or a tokenizer holds, and the further copies of one that it is reading."""
    num_bytes = _COPIES_OF_HELD_REQUEST * settings.max_queued_bytes
    num_bytes += _COPIES_WHILE_READING * settings.max_request_bytes
    return Transient("requests", num_bytes, ("--max-queued-bytes", "--max-request-bytes"))


def _tokenizing_bytes(context_length: int) -> int:
    """The memory of the one long text that a tokenizer encodes at a time."""
    num_tokens = max(MAX_TOKENIZE_LENGTH, 2 * context_length)
    num_chars = min(MAX_TEXT_BYTES, _MAX_CHARS_PER_TOKEN * context_length)
    return num_tokens * _TOKENIZING_BYTES_PER_TOKEN + num_chars * _TOKENIZING_BYTES_PER_CHAR


def _tokenizer_transients(family: Family, settings: Settings) -> list[Transient]:
    tokenizing_bytes = _tokenizing_bytes(settings.context_length(family.context_length))
    transients = [_request_bodies(settings), Transient("tokenizing", tokenizing_bytes, ("--max-model-len",))]
    if family.pooler:
        transients.append(Transient("tokens to pool", MAX_POOLING_TOKENS * _BYTES_PER_POOLED_TOKEN))
    if family.modalities and not family.has_decoder:
        transients.append(Transient("preprocessed media", settings.encoder_replicas * _ENCODER_INPUT_BYTES))
    elif family.modalities and _item_towers(family):
        # Each is made only once the stage that it goes to has reserved room for it.
        input_bytes = settings.encoder_replicas * _ENCODER_INPUT_BYTES
        embedding_bytes = settings.decoder_replicas * _decoder_embedding_bytes(family, settings)
        transients.append(Transient("preprocessed media", input_bytes))
        transients.append(Transient("embeddings", embedding_bytes, _EMBEDDING_FLAGS))
    if "image" in family.modalities:
        pixel_bytes = MEDIA_POOL_BUDGET_BYTES + max_bytes_per_image(settings.max_image_pixels)
        transients.append(Transient("decoded images", pixel_bytes, ("--max-image-pixels",)))
    elif family.modalities and _item_towers(family) and not family.language_model.num_encoder_tokens:
        # Audio in a prompt shares the budget with images, of which the largest takes more.
        audio_bytes = MEDIA_POOL_BUDGET_BYTES + audio_preprocess_bytes(MAX_PROMPT_AUDIO_SAMPLES)
        transients.append(Transient("decoded audio", audio_bytes))
    elif not family.modalities and family.has_decoder and settings.media_limit("file"):
        # Two are read at a time, and a subprocess may hold three copies of its file.
        num_bytes = MEDIA_POOL_BUDGET_BYTES + 3 * settings.max_request_bytes + PARSED_MEDIA_CACHE_BYTES
        transients.append(Transient("documents", num_bytes, ("--max-request-bytes",)))
    if family.has_decoder and _takes_rasters(family, settings):
        transients.append(Transient("frames and pages", RASTER_CACHE_BYTES + PARSED_MEDIA_CACHE_BYTES))
    return transients


def _takes_rasters(family: Family, settings: Settings) -> bool:
    """Whether a request may bring frames or pages, of which only the context limits the number."""
    takes_pages = settings.media_limit("file") and settings.media_limit("image")
    return "image" in family.modalities and bool(takes_pages or settings.media_limit("video"))


def _encoder_transients(family: Family, settings: Settings) -> list[Transient]:
    towers = _item_towers(family)
    if not towers or not family.modalities:
        return []
    num_tokens = max(_max_attachment_tokens(family, settings, tower) for tower in towers)
    # The batches' outputs are joined into a second copy.
    output_bytes = 2 * num_tokens * _bytes_per_embedding(family, settings)
    return [
        Transient("preprocessed media", _ENCODER_INPUT_BYTES),
        Transient("embeddings", output_bytes),
        Transient("a request's own mm_processor_kwargs", _unplanned_activation_bytes(family, settings)),
    ]


def _decoder_transients(family: Family, settings: Settings) -> list[Transient]:
    transients = []
    if family.modalities:
        transients.append(
            Transient("embeddings", _decoder_embedding_bytes(family, settings), _EMBEDDING_FLAGS)
        )
    if family.language_model.per_layer_input_size and not settings.is_on_gpu:
        # Only the rows that tokens have used are resident, and the kernel may drop them again.
        transients.append(Transient("mapped per-layer embeddings", per_layer_table_bytes(family)))
    if family.quantization in INTEGER_BITS:
        tables = [name for name in family.tensor_names(None) if is_token_table(name, family)]
        num_bytes = sum(family.checkpoint.tensors[name].nbytes for name in tables)
        transients.append(Transient("mapped token embeddings", num_bytes))
    return transients


def _item_towers(family: Family) -> list[TowerSpec]:
    """The towers that take whole items. A stream passes through the stages a few steps at a time."""
    return [tower for tower in family.towers if not isinstance(tower, StreamingTowerSpec)]


def _decoder_embedding_bytes(family: Family, settings: Settings) -> int:
    """The embeddings that a decoder holds: its budget, and those of one request, which may exceed it."""
    bytes_per_token = _bytes_per_embedding(family, settings)
    num_cache_tokens = _max_kv_cache_bytes(family, settings) // kv_bytes_per_token(family, settings)
    budget_tokens = max_embedding_tokens(num_cache_tokens, bytes_per_token)
    return (budget_tokens + _max_request_tokens(family, settings)) * bytes_per_token


def _max_kv_cache_bytes(family: Family, settings: Settings) -> int:
    if settings.is_on_gpu and not settings.kv_cache_memory_bytes:
        # The cache grows into the GPU's free memory.
        return sys.maxsize
    return kv_cache_bytes(family, settings)


def _max_prompt_tokens(family: Family, settings: Settings) -> int:
    """The longest prompt that the context and the KV cache allow. A longer one gets no embeddings."""
    lengths = range(1, settings.context_length(family.context_length) + 1)
    cache_bytes_needed = functools.partial(kv_bytes_per_request, family, settings)
    return bisect.bisect_right(lengths, _max_kv_cache_bytes(family, settings), key=cache_bytes_needed)


def _max_request_tokens(family: Family, settings: Settings) -> int:
    """The most embeddings in one prompt."""
    if num_encoder_tokens := family.language_model.num_encoder_tokens:
        return num_encoder_tokens
    if _takes_rasters(family, settings):
        return _max_prompt_tokens(family, settings)
    num_tokens = sum(
        settings.media_limit(modality) * _max_attachment_tokens(family, settings, spec.tower)
        for modality, spec in family.modalities.items()
    )
    return min(num_tokens, _max_prompt_tokens(family, settings))


def _max_attachment_tokens(family: Family, settings: Settings, tower: TowerSpec) -> int:
    return int(tower.max_output_tokens) or settings.context_length(family.context_length)


def _bytes_per_embedding(family: Family, settings: Settings) -> int:
    return family.language_model.media_width * element_size(family, settings)


def _unplanned_activation_bytes(family: Family, settings: Settings) -> int:
    """The activations, beyond the planned ones, of an image larger than the server's settings give."""
    if settings.is_on_gpu:
        return 0
    num_bytes = 0
    for tower in family.towers:
        if isinstance(tower, VariableLengthTowerSpec):
            num_bytes += tower_activation_bytes(family, settings, tower, tower.max_requested_length)
            num_bytes -= tower_activation_bytes(family, settings, tower, tower.max_sequence_length)
    return num_bytes
