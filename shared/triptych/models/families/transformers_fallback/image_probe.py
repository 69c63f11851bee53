"""A dry run of a whole model on an image, which checks that its tower and language model can run apart."""

import copy
import functools
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.transformers_fallback.model import (
    Model,
    Unsupported,
    attending_with,
    set_attention,
)
from triptych.models.families.transformers_fallback.modules import materialize
from triptych.models.families.transformers_fallback.processor import SAMPLE_SIZE, TransformersImageProcessor
from triptych.models.families.transformers_fallback.stubs import StubSource, stub_attention
from triptych.models.families.transformers_fallback.text_probe import MASKED_ATTENTION, AttentionRecorder
from triptych.models.families.transformers_fallback.vision import get_image_features, use_tower_attention

_COMPARED_INPUTS = ("inputs_embeds", "position_ids", "attention_mask", "cache_position")


def probe_image(checkpoint: Checkpoint, processor: TransformersImageProcessor) -> None:
    """Raises Unsupported unless an image only replaces its tokens' embeddings, as a span does."""
    model = Model(checkpoint)
    materialize(model, StubSource(), lambda _: True)
    _skip_repeated_layers(model)
    use_tower_attention(model)
    set_attention(model.decoder, MASKED_ATTENTION)
    image = Image.new("RGB", SAMPLE_SIZE, "orange")
    inputs = processor.model_inputs(image)
    _, tensors = processor.process(image)

    decoder_modules = set(model.decoder.modules())
    recorder = AttentionRecorder(checks_masks=True)

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        if module not in decoder_modules:
            return stub_attention(query, value)
        if getattr(mask, "sliding_window", None) is None:
            raise Unsupported(
                "an image's tokens attend to each other in both directions, or by a mask of its own"
            )
        return recorder(module, query, key, value, mask, **options)

    given: dict[str, Any] = {}
    model.decoder.register_forward_pre_hook(lambda _, __, kwargs: given.update(kwargs), with_kwargs=True)
    with attending_with(attend):
        features = get_image_features(model, tensors)
    token_ids = inputs["input_ids"][0]
    is_image = token_ids == model.root.config.image_token_id
    if len(features) != is_image.sum():
        raise Unsupported(
            f"its tower makes {len(features)} embeddings for its processor's {int(is_image.sum())} tokens"
        )
    with attending_with(attend):
        model.root(**inputs, use_cache=False, logits_to_keep=1)

    for name, value in given.items():
        is_tensor = isinstance(value, Tensor | list | tuple)
        if is_tensor and name not in _COMPARED_INPUTS and name not in inputs:
            raise Unsupported(f"its language model takes {name} from an image, besides the embeddings")

    expected = model.embed(token_ids)
    expected[is_image] = features
    if "inputs_embeds" not in given or not torch.allclose(given["inputs_embeds"][0], expected, atol=1e-5):
        raise Unsupported("an image's features do not simply replace the embeddings of its tokens")

    grid_width = processor.measure(*SAMPLE_SIZE).grid_width if model.has_mrope else 0
    position_ids = given.get("position_ids")
    if position_ids is None:
        position_ids = torch.arange(len(token_ids))
    positions = position_ids.reshape(-1, len(token_ids))[-3:]
    if not (positions == _span_positions(is_image, grid_width)).all():
        raise Unsupported("it numbers an image's tokens neither in order nor as Qwen-VL's M-RoPE does")


def _skip_repeated_layers(model: Model) -> None:
    """Makes a tower's layers of one class and input shape compute only once, which saves most of the time."""
    outputs: dict[tuple[type, torch.Size], Any] = {}

    def forward_once(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        hidden_states = args[0] if args else kwargs["hidden_states"]
        key = (type(layer), hidden_states.shape)
        if key not in outputs:
            outputs[key] = type(layer).forward(layer, *args, **kwargs)
        return copy.deepcopy(outputs[key])

    for name, module in model.root.named_modules():
        if isinstance(module, GradientCheckpointingLayer) and model.is_in_tower(name):
            module.forward = functools.partial(forward_once, module)


def _span_positions(is_image: Tensor, grid_width: int) -> Tensor:
    """Returns the [3, num_tokens] positions that the decoder gives a prompt with one image."""
    positions = torch.arange(len(is_image)).repeat(3, 1)
    if grid_width:
        start = int(is_image.nonzero()[0])
        cells = torch.arange(int(is_image.sum()))
        grid = torch.stack([torch.zeros_like(cells), cells // grid_width, cells % grid_width])
        positions[:, is_image] = start + grid
        positions[:, start + len(cells) :] -= len(cells) - 1 - grid.max()
    return positions
