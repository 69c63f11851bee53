"""Voxtral's language model: a Llama whose MLP inputs are conditioned on the transcription delay."""

import math

import torch
from torch.nn import functional

from triptych.models.families.voxtral_realtime import delay_steps
from triptych.models.family import Family
from triptych.models.layers.language_model import LanguageModel
from triptych.models.layers.loader import WeightLoader

_ADA_NORM_RANK = 32
_TIME_EMBEDDING_THETA = 10_000


class VoxtralLanguageModel(LanguageModel):
    """Folds the adaptive RMSNorms into the ordinary ones, since every request has the same delay."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        super().__init__(loader, family, max_tokens)
        hidden_size = self.spec.hidden_size
        half = hidden_size // 2
        inv_freq = torch.exp(-math.log(_TIME_EMBEDDING_THETA) * torch.arange(half) / half)
        angles = delay_steps(loader.checkpoint.read_json("tekken.json")) * inv_freq
        time_embedding = torch.cat([angles.cos(), angles.sin()])
        for index, layer in enumerate(self.transformer.layers):
            ada_norm = loader.child(f"{self.spec.prefix}.layers.{index}.ada_rms_norm")
            down = ada_norm.tensor("linear1.weight", _ADA_NORM_RANK, hidden_size).float()
            up = ada_norm.tensor("linear2.weight", hidden_size, _ADA_NORM_RANK).float()
            scale = 1 + up @ functional.gelu(down @ time_embedding)
            layer.mlp_norm.weight.mul_(scale.to(self.kernels.device))
