"""Small random Gemma 3 checkpoints, and transformers as their oracle."""

import io
import json

import torch
import transformers
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from support import families
from support.models import save_random

SLIDING_WINDOW = 20
TOKENS_PER_IMAGE = 36
"""More than the window, so that an image's first tokens are outside the window of its last."""
TEXT = families.TEXT | {
    "num_hidden_layers": 7,
    "sliding_window_pattern": 3,
    "sliding_window": SLIDING_WINDOW,
    "head_dim": 24,
    "query_pre_attn_scalar": 40,
    "rope_theta": 900.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
VISION = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 96,
    "patch_size": 8,
    "vision_use_head": False,
}
SPECIAL_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}


def _save_weights(model_class, config, folder):
    model = save_random(model_class, config, folder)
    # Tied embeddings as large as the other families' would make the model repeat its last token.
    model.get_input_embeddings().weight.data *= 0.1
    model.save_pretrained(folder)


def save(folder, **text_changes):
    """Saves a model with a vision tower, with the config and the tensor names that were published."""
    token_ids = families.save_tokenizer(folder, list(SPECIAL_TOKENS.values()), "<start_of_image>")
    config = {
        "text_config": TEXT | text_changes | {"model_type": "gemma3_text"},
        "vision_config": VISION | {"model_type": "siglip_vision_model"},
        "mm_tokens_per_image": TOKENS_PER_IMAGE,
        **{f"{name}_index": token_id for name, token_id in zip(SPECIAL_TOKENS, token_ids, strict=True)},
    }
    published = json.dumps(config | {"model_type": "gemma3"})
    _save_weights(
        transformers.Gemma3ForConditionalGeneration,
        transformers.Gemma3Config.from_dict(json.loads(published)),
        folder,
    )
    (folder / "config.json").write_text(published)
    families.edit_names(folder, (r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model."))
    Gemma3ImageProcessorPil(size={"height": 96, "width": 96}).save_pretrained(folder)
    return folder


def save_text(folder, **changes):
    """Saves a text-only model, with the config that transformers writes today."""
    families.save_tokenizer(folder, [], "none")
    config = transformers.Gemma3TextConfig(**json.loads(json.dumps(TEXT | changes)))
    _save_weights(transformers.Gemma3ForCausalLM, config, folder)
    return folder


class Gemma3Oracle(families.Oracle):
    def __init__(self, folder):
        super().__init__(folder)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            folder, extra_special_tokens=SPECIAL_TOKENS
        )
        image_processor = Gemma3ImageProcessorPil.from_pretrained(folder)
        self._processor = transformers.Gemma3Processor(
            image_processor, tokenizer, image_seq_length=TOKENS_PER_IMAGE
        )

    def inputs(self, text, images, **options):
        prompt = (
            f"<|im_start|>user\n{'<start_of_image>' * len(images)}{text}<|im_end|>\n<|im_start|>assistant\n"
        )
        inputs = self._processor(
            images=[images] if images else None, text=prompt, return_tensors="pt", **options
        )
        pixels = {"pixel_values": inputs["pixel_values"]} if images else {}
        return inputs["input_ids"][0].tolist(), pixels

    def logits(self, token_ids, inputs, is_bidirectional=True):
        is_image = token_ids == self.model.config.image_token_id
        token_type_ids = (is_image & is_bidirectional).long()
        return self.model(input_ids=token_ids, token_type_ids=token_type_ids, **inputs).logits

    @torch.no_grad()
    def causal_logits(self, text, image):
        """The last logits if the image's tokens attended only to earlier ones."""
        prompt, inputs = self.inputs(text, [Image.open(io.BytesIO(image))])
        return self.logits(torch.tensor([prompt]), inputs, is_bidirectional=False)[0, -1]
