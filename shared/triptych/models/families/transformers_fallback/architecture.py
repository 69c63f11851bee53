"""Turns what the dry runs find into a `Family`, from which the model is scheduled, cached and planned."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.transformers_fallback.model import Model, Unsupported, load_config, refusing
from triptych.models.families.transformers_fallback.modules import is_linear, parallelism
from triptych.models.families.transformers_fallback.tensor_names import TensorNames
from triptych.models.families.transformers_fallback.text_probe import (
    TextFindings,
    check_layer_kinds,
    probe_text,
)
from triptych.models.family import Family, ModalitySpec, TokenizerOverrides, TowerSpec
from triptych.models.rope_scaling import NO_ROPE, scaled_context_length
from triptych.models.specs import LanguageModelSpec, LayerSpec, MLPSpec, NormSpec

_PACKAGE = __name__.rpartition(".")[0]
_LIVE_ACTIVATIONS = 5
"""How many tensors as wide as a layer's widest exist at once in transformers' layers, which fuse nothing."""
_UNUSED_NORM = NormSpec("", 0.0)


def examine(checkpoint: Checkpoint, tp_size: int) -> tuple[Family, Callable[[str], str]]:
    """Returns the model's family, and the function that renames its tensors."""
    with refusing(checkpoint, "building it from config.json"):
        check_layer_kinds(load_config(checkpoint))
        model = Model(checkpoint)
        names = TensorNames(model.root)
        tower_prefixes = _tower_prefixes(model)
    with refusing(checkpoint, "a dry run of its language model"):
        context_length = _context_length(model.decoder.config, checkpoint.overridden_rope_fields)
        findings = probe_text(model, context_length)
    replicated_weights = ""
    if tp_size > 1:
        with refusing(checkpoint, f"dividing it by its tp_plan for --tensor-parallel-size {tp_size}"):
            _check_tp_size(checkpoint, findings, context_length, tp_size)
        replicated_weights = _undivided_layers(model, tp_size)

    ignored = [*model.root._keys_to_ignore_on_load_unexpected, r"\.(attn|attention)\.(masked_)?bias$"]
    family = Family(
        checkpoint,
        _language_model_spec(model, findings, context_length),
        ignored_weights=f".*(?:{'|'.join(sorted(ignored))})",
        replicated_weights=replicated_weights,
        language_model_class=f"{_PACKAGE}.language_model:TransformersLanguageModel",
        is_fallback=True,
    )
    if model.takes_images:
        with refusing(checkpoint, "loading its image processor"):
            family = _with_images(family, model, tower_prefixes)
    return family, names.rename


def _context_length(config: Any, overridden_rope_fields: set[str]) -> int:
    """Returns the config's context as RoPE scaling extends it, cut to where the frequencies stay the same."""
    length = getattr(config, "max_position_embeddings", None) or 2048
    parameters = getattr(config, "rope_parameters", None) or {}
    if overridden_rope_fields and not hasattr(type(config), "rope_parameters"):
        raise Unsupported(NO_ROPE)
    length = scaled_context_length(parameters, length, overridden_rope_fields)
    for each in (parameters, *parameters.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            # Past this, transformers changes the frequencies of every earlier token too.
            length = min(length, each["original_max_position_embeddings"])
    return int(length)


def _check_tp_size(checkpoint: Checkpoint, whole: TextFindings, context_length: int, tp_size: int) -> None:
    """Refuses a number of ranks among which the model's `tp_plan` does not divide its heads."""
    for layer in whole.layers:
        if layer.num_kv_heads % tp_size:
            raise Unsupported(
                f"--tensor-parallel-size {tp_size} does not divide its {layer.num_kv_heads} KV heads"
            )
    shard = probe_text(Model(checkpoint), context_length, tp_size)
    for layer, part in zip(whole.layers, shard.layers, strict=True):
        if (part.num_heads * tp_size, part.num_kv_heads * tp_size) != (layer.num_heads, layer.num_kv_heads):
            raise Unsupported("it has no tp_plan that divides its heads, so --tensor-parallel-size must be 1")


def _undivided_layers(model: Model, tp_size: int) -> str:
    """Returns a regex for the names of the linear layers that the `tp_plan` leaves whole."""
    patterns = {
        "".join(r"\d+\." if part.isdigit() else rf"{part}\." for part in name.split("."))
        for name, module in model.root.named_modules()
        if is_linear(module) and model.is_in_decoder(name) and not parallelism(model, name, tp_size)
    }
    return "|".join(sorted(patterns))


def _language_model_spec(model: Model, findings: TextFindings, context_length: int) -> LanguageModelSpec:
    """Describes the layers as far as the cache and the memory plan read them. Nothing is built from this."""
    layers = []
    for attention in findings.layers:
        # A multiple of the heads, so that any number of ranks that divides those divides this.
        width = (
            math.ceil(_LIVE_ACTIVATIONS * findings.widest_activation / attention.num_heads)
            * attention.num_heads
        )
        layers.append(LayerSpec(_UNUSED_NORM, attention, _UNUSED_NORM, MLPSpec(width)))
    return LanguageModelSpec(
        vocab_size=findings.vocab_size,
        hidden_size=findings.hidden_size,
        max_position_embeddings=context_length,
        layers=tuple(layers),
        final_norm=_UNUSED_NORM,
        prefix=model.decoder_name,
        lm_head_name=model.head_name,
        # transformers' layers may wait for the device, which a graph cannot.
        supports_cuda_graphs=False,
    )


def _tower_prefixes(model: Model) -> tuple[str, ...]:
    """Returns the shortest prefixes that cover the tower's tensors and none of the language model's."""
    prefixes = set()
    for name in filter(model.is_in_tower, model.root.state_dict()):
        parts = name.split(".")
        candidates = (".".join(parts[:length]) + "." for length in range(1, len(parts)))
        shared = (f"{model.decoder_name}.", f"{model.head_name}.")
        prefixes.add(
            next((each for each in candidates if not any(path.startswith(each) for path in shared)), name)
        )
    return tuple(sorted(prefixes))


def _with_images(family: Family, model: Model, tower_prefixes: tuple[str, ...]) -> Family:
    """Adds the image processor and the tower, sized for the largest image."""
    # Imported here, so that a text model's processes load no image code.
    from triptych.models.families.transformers_fallback.processor import TransformersImageProcessor

    if not hasattr(model.root.base_model, "get_image_features") and not hasattr(
        model.root, "get_image_features"
    ):
        raise Unsupported("it has no get_image_features, so its tower cannot be run apart")
    processor = TransformersImageProcessor(family.checkpoint)
    largest = processor.measure(*processor.largest_size())
    vision: Any = getattr(model.root.config, "vision_config", None)
    # DeepSeek-OCR's tower has two stages, of which SAM takes the most memory.
    vision = getattr(vision, "sam_config", vision)
    patch_size = getattr(vision, "patch_size", 14)
    patch_area = patch_size**2 if isinstance(patch_size, int) else math.prod(patch_size[-2:])
    # Pixtral masks the patches of an image densely, and SAM adds a bias for each head.
    num_masks = vision.num_attention_heads if getattr(vision, "use_rel_pos", False) else 1
    tower = TowerSpec(
        implementation=f"{_PACKAGE}.tower:TransformersTower",
        weight_prefixes=tower_prefixes,
        hidden_size=getattr(vision, "hidden_size", family.language_model.hidden_size),
        max_sequence_length=largest.num_pixels // patch_area,
        num_mask_elements=num_masks * (largest.crop_pixels // patch_area) ** 2,
    )
    overrides = TokenizerOverrides(
        special_tokens=(processor.placeholder_token, processor.embed_token), adds_bos_to_chat=True
    )
    image = ModalitySpec(f"{_PACKAGE}.processor:TransformersImageProcessor", tower)
    return replace(family, modalities={"image": image}, tokenizer_overrides=overrides)
