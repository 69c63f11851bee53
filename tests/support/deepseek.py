"""DeepSeek-VL2, which transformers lacks, joined from its language models and its SigLIP."""

import json
import re

import numpy as np
import torch
import transformers
from PIL import ImageOps
from safetensors.torch import load_file, save_file
from torch.nn import functional

from support.families import TEXT, Oracle, save_tokenizer
from support.models import randomize, save_random

EDGE = 76
WIDTH = 32
LANGUAGE = TEXT | {
    "num_key_value_heads": 4,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "kv_lora_rank": 80,
    "q_lora_rank": None,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "topk_method": "greedy",
}
SIGMOID_ROUTING = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.0,
}
"""The largest size's routing, with groups too."""
WITHOUT_MLA = {
    "use_mla": False,
    "kv_lora_rank": None,
    "qk_nope_head_dim": 0,
    "qk_rope_head_dim": 0,
    "v_head_dim": 0,
}
"""The smallest size's attention, which is Llama's."""
GRIDS = [(across, down) for across in range(1, 10) for down in range(1, 10) if across * down <= 9]
_TIMM_NAMES = {
    r"^(vision_model\.)?": "vision.",
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embedding.weight": "pos_embed",
    "encoder.layers": "blocks",
    "post_layernorm": "norm",
    "layer_norm": "norm",
    "self_attn.out_proj": "attn.proj",
    "self_attn.q_proj": "attn.qkv",
}


def published_names(language, vision, projector):
    tensors = {f"language.{name}": tensor for name, tensor in language.items()} | projector
    for name, tensor in vision.items():
        if "q_proj" in name:
            tensor = torch.cat([vision[name.replace("q_proj", f"{each}_proj")] for each in "qkv"])
        if not re.search("[kv]_proj", name):
            for pattern, replacement in _TIMM_NAMES.items():
                name = re.sub(pattern, replacement, name, count=1)
            tensors[name] = tensor[None] if name == "vision.pos_embed" else tensor
    return tensors


def language_model(fields):
    """Builds the model of transformers that a `language_config` describes."""
    name = "DeepseekV3" if fields["topk_method"] == "noaux_tc" else "DeepseekV2"
    with_mla = {name: value for name, value in fields.items() if name not in WITHOUT_MLA}
    config = getattr(transformers, f"{name}Config")(**fields if fields.get("use_mla", True) else with_mla)
    model = getattr(transformers, f"{name}ForCausalLM")(config)
    if not fields.get("use_mla", True):
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**with_mla))
        for layer, with_experts in zip(llama.model.layers, model.model.layers, strict=True):
            layer.mlp = with_experts.mlp
        return llama
    return model


def unfuse_experts(tensors):
    """Gives each expert its own three weights, as published, where transformers stacks them."""
    for name in [each for each in tensors if ".experts." in each]:
        prefix, _, kind = name.rpartition(".")
        names = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for part, stacked in zip(names, tensors.pop(name).chunk(len(names), dim=1), strict=True):
            tensors |= {f"{prefix}.{index}.{part}.weight": each for index, each in enumerate(stacked)}
    return tensors


def _random_language_model(fields):
    torch.manual_seed(0)
    model = randomize(language_model(fields)).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.3)
    return model


def save(folder, **language_changes):
    """Saves the checkpoint, with the oracle's copies of its two parts beside it."""
    save_tokenizer(
        folder,
        [
            "<image>",
            "<|ref|>",
            "<|/ref|>",
            "<|det|>",
            "<|/det|>",
            "<|grounding|>",
            "<|User|>",
            "<|Assistant|>",
        ],
    )
    language = _random_language_model(LANGUAGE | language_changes).state_dict()
    torch.save(language, folder / "language.pt")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, image_size=EDGE, patch_size=14, vision_use_head=False)
    vision = save_random(transformers.SiglipVisionModel, config, folder / "vision")
    shapes = {
        "layers.0.weight": (64, 4 * WIDTH),
        "layers.0.bias": (64,),
        "layers.2.weight": (64, 64),
        "layers.2.bias": (64,),
    }
    projector = {f"projector.{name}": torch.randn(shape) / 6 for name, shape in shapes.items()}
    projector |= {
        name: torch.randn(64) for name in ("image_newline", "view_seperator", "vision.attn_pool.latent")
    }
    language = {name: each.clone() for name, each in unfuse_experts(language).items()}
    save_file(published_names(language, vision.state_dict(), projector), folder / "model.safetensors")
    config = {
        "model_type": "deepseek_vl_v2",
        "language_config": LANGUAGE | language_changes,
        "vision_config": {"layers": 2, "width": WIDTH, "heads": 2, "mlp_ratio": 1.76, "image_size": EDGE},
        "projector_config": {"n_embed": 64},
        "candidate_resolutions": [[EDGE * across, EDGE * down] for across, down in GRIDS],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class DeepseekOracle(Oracle):
    def load(self, folder):
        self.vision = transformers.SiglipVisionModel.from_pretrained(folder / "vision")
        self.tensors = load_file(folder / "model.safetensors")
        model = language_model(json.loads((folder / "config.json").read_text())["language_config"])
        model.load_state_dict(torch.load(folder / "language.pt"))
        return model.eval()

    def inputs(self, text, images):
        embeddings = [self._embed(image, is_cropped=len(images) <= 2) for image in images]
        placeholders = "".join("<image>" * len(each) + "\n" for each in embeddings)
        return self.tokenizer.encode(
            f"{self.tokenizer.bos_token}<|User|>: {placeholders}{text}\n\n<|Assistant|>:"
        ), embeddings

    def logits(self, token_ids, embeddings):
        hidden = self.model.get_input_embeddings()(token_ids)
        if embeddings:
            hidden[token_ids == self.tokenizer.convert_tokens_to_ids("<image>")] = torch.cat(embeddings)
        return self.model(inputs_embeds=hidden).logits

    def _embed(self, image, is_cropped):
        def effective_then_waste(grid):
            scale = EDGE * min(grid[0] / image.width, grid[1] / image.height)
            effective = min(int(image.width * scale) * int(image.height * scale), image.width * image.height)
            return -effective, grid[0] * grid[1] * EDGE**2 - effective

        across, down = min(GRIDS, key=effective_then_waste) if is_cropped else (1, 1)
        global_view, padded = (
            ImageOps.pad(image, (EDGE * x, EDGE * y), color=(127,) * 3) for x, y in ((1, 1), (across, down))
        )
        crops = [
            [
                self._view(padded.crop((x * EDGE, y * EDGE, (x + 1) * EDGE, (y + 1) * EDGE)))
                for x in range(across)
            ]
            for y in range(down)
        ]
        newline = self.tensors["image_newline"][None]
        parts = [part for row in self._view(global_view) for part in (row, newline)] + [
            self.tensors["view_seperator"][None]
        ]
        for crop_row in crops:
            for row in range(len(crop_row[0])):
                parts += [*(crop[row] for crop in crop_row), newline]
        return torch.cat(parts)

    def _view(self, image):
        pixels = torch.from_numpy(np.asarray(image) / 127.5 - 1).float().permute(2, 0, 1)[None]
        grid = self.vision(pixels).last_hidden_state.view(1, 5, 5, WIDTH).permute(0, 3, 1, 2)
        embeddings = functional.unfold(functional.pad(grid, (0, 1, 0, 1)), 2, stride=2)[0].T
        first, second = (
            [self.tensors[f"projector.layers.{index}.{name}"] for name in ("weight", "bias")]
            for index in (0, 2)
        )
        return functional.linear(functional.gelu(functional.linear(embeddings, *first)), *second).view(
            3, 3, -1
        )
