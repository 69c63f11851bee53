"""Runs the image half of a transformers model."""

import inspect
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from triptych.models.families.transformers_fallback.model import Model, configs_of, register_attention

_TOWER_ATTENTION = "triptych_tower"
"""The attention implementation that gets the masks which `sdpa` would."""

register_attention(_TOWER_ATTENTION)
AttentionMaskInterface.register(_TOWER_ATTENTION, sdpa_mask)


def use_tower_attention(model: Model) -> None:
    """Makes the modules that would use `sdpa` call the function given to `attending_with` instead."""
    for config in configs_of(model.root):
        if config._attn_implementation == "sdpa":
            config._attn_implementation = {"": _TOWER_ATTENTION}


def get_image_features(model: Model, tensors: Mapping[str, Tensor]) -> Tensor:
    """Returns the [num_tokens, hidden_size] embeddings of one image, given its processor's tensors."""
    owner = model.root.base_model if hasattr(model.root.base_model, "get_image_features") else model.root
    parameters = inspect.signature(owner.get_image_features).parameters
    arguments = {name: tensor for name, tensor in tensors.items() if name in parameters}
    features = owner.get_image_features(**arguments, return_dict=True).pooler_output
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
