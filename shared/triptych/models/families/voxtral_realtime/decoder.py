"""Llama with a sliding window, whose MLPs are told the delay."""

import math

import torch
from torch.nn import functional

from triptych.models.families.voxtral_realtime import delay_steps
from triptych.models.family import Family
from triptych.models.layers import llama
from triptych.models.layers.language_model import LanguageModel
from triptych.models.layers.loader import Loader

_RANK, _THETA = 32, 10_000


def load(root: Loader, family: Family, max_rows: int) -> LanguageModel:
    model, hidden = llama.load(root, family, max_rows), family.text.hidden
    frequencies = torch.exp(-math.log(_THETA) * torch.arange(hidden // 2) / (hidden // 2))
    angles = delay_steps(root.checkpoint.read_json("tekken.json")) * frequencies
    delay = torch.cat([angles.cos(), angles.sin()])
    # The delay is the same for every request, so its scale becomes part of each norm's weight.
    for index, layer in enumerate(model.stack.layers):
        scaling = root.under(f"{family.text.body}.layers.{index}.ada_rms_norm")
        low = functional.gelu(scaling.tensor("linear1.weight", _RANK, hidden).float() @ delay)
        scale = 1 + scaling.tensor("linear2.weight", hidden, _RANK).float() @ low
        layer.mlp_norm.weight.mul_(scale.to(root.kernels.device))
    return model
