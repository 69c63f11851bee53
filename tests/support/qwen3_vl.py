"""Small random Qwen3-VL checkpoints in the published layout, and transformers as their oracle."""

import json

import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support import families
from support.models import save_random

TEXT = families.TEXT | {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "rope_scaling": {"mrope_interleaved": True, "mrope_section": [6, 3, 3], "rope_type": "default"},
    "rope_theta": 100,
    "bos_token_id": 1,
}
VISION = {
    "deepstack_visual_indexes": [0, 2],
    "depth": 4,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 48,
    "in_channels": 3,
    "intermediate_size": 60,
    "num_heads": 2,
    "num_position_embeddings": 49,
    "out_hidden_size": 64,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
PREPROCESSOR = {
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
"""As published."""


def save_tokenizer_and_processor(folder):
    """Saves all but the config and the weights, and returns the config's fields that name tokens."""
    names = [
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|box_start|>",
        "<|box_end|>",
        "<|video_pad|>",
    ]
    start, end, image, *_, video = families.save_tokenizer(
        folder, names, "<|vision_start|><|image_pad|><|vision_end|>"
    )
    # An image of 16 tokens is enough to tell rows from columns.
    size = PREPROCESSOR["size"] | {"shortest_edge": 16384}
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR | {"size": size}))
    return {
        "image_token_id": image,
        "video_token_id": video,
        "vision_start_token_id": start,
        "vision_end_token_id": end,
    }


def save(folder, model_type="qwen3_vl", vision=None, **text_changes):
    """Saves a model with the config that was published, whose tower has the whole model's `model_type`."""
    config = save_tokenizer_and_processor(folder) | {
        "model_type": model_type,
        "text_config": TEXT | text_changes | {"model_type": f"{model_type}_text"},
        "vision_config": VISION | (vision or {}) | {"model_type": model_type},
        "tie_word_embeddings": False,
    }
    published = json.dumps(config)
    built = transformers.AutoConfig.for_model(**json.loads(published))
    save_random(transformers.AutoModelForImageTextToText.from_config, built, folder)
    (folder / "config.json").write_text(published)
    return folder


def save_moe(folder):
    """Saves a model with one dense layer. As published, its experts are [experts, inputs, outputs]."""
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    save(folder, "qwen3_vl_moe", **experts, mlp_only_layers=[1], norm_topk_prob=True, decoder_sparse_step=1)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if ".experts." in name:
            shape = (6, 64, 96) if name.endswith("gate_up_proj") else (6, 48, 64)
            tensors[name] = tensor.new_empty(shape).normal_(0, 1.5 / shape[1] ** 0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class Qwen3VLOracle(families.QwenOracle):
    def __init__(self, folder):
        super().__init__(folder)
        self.image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def inputs(self, text, images, **options):
        inputs = self.image_processor(images, return_tensors="pt", **options) if images else {}
        pads = ("<|image_pad|>" * int(grid.prod() // 4) for grid in inputs.get("image_grid_thw", ()))
        return self.prompt(text, [f"<|vision_start|>{each}<|vision_end|>" for each in pads]), inputs
