"""A small random GLM-OCR in the published layout, and transformers as its oracle."""

import json

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.glm46v.image_processing_pil_glm46v import Glm46VImageProcessorPil

from support import families
from support.models import save_random

TEXT = families.TEXT | {
    "model_type": "glm_ocr_text",
    "head_dim": 32,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "default",
        "mrope_section": [4, 6, 6],
        "partial_rotary_factor": 1.0,
        "rope_theta": 100,
    },
    "tie_word_embeddings": False,
}
VISION = {
    "model_type": "glm_ocr_vision",
    "attention_bias": True,
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 14,
}
PREPROCESSOR = {
    "size": {"shortest_edge": 12544, "longest_edge": 9633792},
    "do_rescale": True,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "image_processor_type": "Glm46VImageProcessor",
    "processor_class": "Glm46VProcessor",
}
"""As published."""


def mtp_tensors(tensors, config):
    """The published tensors of the layer for multi-token prediction, which transformers does not build."""
    width = config["hidden_size"]
    first_layer = "model.language_model.layers.0."
    shapes = {
        name.removeprefix(first_layer): each.shape for name, each in tensors.items() if first_layer in name
    }
    shapes |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), (width,))
    shapes |= dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), (config["vocab_size"], width))
    shapes["eh_proj.weight"] = (width, 2 * width)
    prefix = f"model.language_model.layers.{config['num_hidden_layers']}."
    return {prefix + name: torch.ones(shape) for name, shape in shapes.items()}


def _save_tokenizer(folder):
    """Saves a tokenizer in which, as in the published one, the image token is added but not special."""
    names = ["<|begin_of_image|>", "<|end_of_image|>", "<|image|>", "<|user|>"]
    token_ids = families.save_tokenizer(folder, names, "<|begin_of_image|><|image|><|end_of_image|>")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] != "<|image|>"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return token_ids


def save(folder, **text_changes):
    start, end, image, user = _save_tokenizer(folder)
    # A turn ends with the end of the text, or with the start of the user's next one.
    text = TEXT | {"eos_token_id": [0, user]} | text_changes
    config = {"model_type": "glm_ocr", "text_config": text, "vision_config": VISION}
    config |= {"image_start_token_id": start, "image_end_token_id": end, "image_token_id": image}
    published = json.dumps(config)
    built = transformers.GlmOcrConfig.from_dict(json.loads(published))
    tensors = save_random(transformers.GlmOcrForConditionalGeneration, built, folder).state_dict()
    save_file(tensors | mtp_tensors(tensors, text), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(published)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


class GlmOcrOracle(families.QwenOracle):
    def __init__(self, folder):
        super().__init__(folder)
        self.image_processor = Glm46VImageProcessorPil.from_pretrained(folder)

    def inputs(self, text, images, **options):
        inputs = self.image_processor(images, return_tensors="pt", **options) if images else {}
        pads = ("<|image|>" * int(grid.prod() // 4) for grid in inputs.get("image_grid_thw", ()))
        return self.prompt(text, [f"<|begin_of_image|>{each}<|end_of_image|>" for each in pads]), inputs
