"""Small random Gemma 4 checkpoints in the published layouts, and transformers as their oracle."""

import copy
import json

import torch
import transformers
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from support import families
from support.models import randomize

SLIDING_WINDOW = 20
"""Shorter than an image, so that its first tokens are outside the window of its last."""
SLIDING = "sliding_attention"
FULL = "full_attention"
TEXT = families.TEXT | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": SLIDING_WINDOW,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    },
    # Published configs have these fields whether they are in use or not.
    "hidden_size_per_layer_input": 0,
    "num_global_key_value_heads": None,
    "use_bidirectional_attention": None,
    "num_experts": None,
    "top_k_experts": None,
    "expert_intermediate_size": None,
}
E2B_TEXT = TEXT | {
    "num_hidden_layers": 7,
    "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": families.VOCAB_SIZE,
}
DENSE_TEXT = TEXT | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
A4B_TEXT = DENSE_TEXT | {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
PATCHES = {"patch_size": 4, "pooling_kernel_size": 3}
VISION = PATCHES | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 3360,
    "rope_parameters": {"rope_type": "default", "rope_theta": 30.0},
}
AUDIO = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [128, 4],
    "output_proj_dims": 48,
    # Small enough to matter.
    "attention_logit_cap": 3.0,
    "gradient_clipping": 2.0,
}
FEATURE_EXTRACTOR = {
    "feature_size": 128,
    "fft_length": 512,
    "frame_length": 320,
    "hop_length": 160,
    "mel_floor": 0.001,
}
_TOKEN_FIELDS = {
    "boi_token_id": "<|image>",
    "eoi_token_id": "<image|>",
    "image_token_id": "<|image|>",
    "boa_token_id": "<|audio>",
    "eoa_token_index": "<audio|>",
    "audio_token_id": "<|audio|>",
    "video_token_id": "<|video|>",
}
_TURN_TOKENS = ["<turn|>", "<|turn>", "<|channel>", "<channel|>"]
_TEMPLATE = """{% for turn in messages %}<|turn>{{ turn.role | replace("assistant", "model") }}
{% for part in turn.content %}{{ part.text if part.type == "text" else "<|" ~ part.type ~ "|>" }}{% endfor %}
{{- "<turn|>\\n" }}{% endfor %}<|turn>model{{ "\\n" }}"""


def _randomize(model, placeholder_ids):
    torch.manual_seed(0)
    randomize(model)
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "_scale", "router.scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("_min", "_max")):
            # Each projection has its own bounds, which clip about a tenth of the values.
            tensor.uniform_(1.5, 2.5).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith(
            ("std_bias", "position_embedding_table", "router.proj.weight", "model.norm.weight")
        ):
            # Unless the final norm flips some signs, a model with a tied head repeats its last token.
            tensor.normal_()
        elif name.endswith(("q_norm.weight", "embedding_projection.weight")):
            # Attention is not scaled, and would see only one token. Media would drown the layers' outputs.
            tensor.mul_(0.3)
    embeddings = model.get_input_embeddings().weight.data.mul_(0.3)
    # transformers would take a generated placeholder for media.
    embeddings[placeholder_ids] = 0
    return model


def _save(folder, model_type, **fields):
    """Saves a model with a config as it was published, which transformers would save in another form."""
    token_ids = families.save_tokenizer(folder, [*_TOKEN_FIELDS.values(), *_TURN_TOKENS])
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    media_ids = dict(zip(_TOKEN_FIELDS, token_ids, strict=False))
    published = fields | {"model_type": model_type}
    loader = transformers.AutoModelForCausalLM
    if "text_config" in fields:
        published |= media_ids
        loader = transformers.AutoModelForImageTextToText
        image_processor = PATCHES | {"max_soft_tokens": 70, "do_normalize": False, "resample": 3}
        (folder / "processor_config.json").write_text(
            json.dumps({"image_processor": image_processor, "feature_extractor": FEATURE_EXTRACTOR})
        )
    model = loader.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(published)))
    _randomize(model, list(media_ids.values())).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(published))
    end_of_turn = token_ids[len(media_ids)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, end_of_turn]}))
    return folder


def save_e2b(folder, **text_changes):
    """Per-layer embeddings, shared caches, double-wide MLPs, causal images and clipped towers."""
    vision = VISION | {"use_clipped_linears": True}
    return _save(
        folder, "gemma4", text_config=E2B_TEXT | text_changes, vision_config=vision, audio_config=AUDIO
    )


def save_a4b(folder, **text_changes):
    """Experts, keys as values, bidirectional images, and a tower whose output is standardized."""
    vision = VISION | {"standardize": True}
    return _save(
        folder, "gemma4", text_config=A4B_TEXT | text_changes, vision_config=vision, audio_config=None
    )


def save_unified(folder):
    """The 12B's layout, which has no towers."""
    vision = PATCHES | {"mm_embed_dim": 48, "output_proj_dims": 48, "model_patch_size": 12}
    return _save(folder, "gemma4_unified", text_config=DENSE_TEXT, vision_config=vision, audio_config={})


def save_text(folder, **changes):
    return _save(folder, "gemma4_text", **E2B_TEXT | changes)


class Gemma4Oracle(families.Oracle):
    def prompt(self, text, media):
        return self.tokenizer.encode(f"<|turn>user\n{''.join(media)}{text}<turn|>\n<|turn>model\n")

    def image_inputs(self, images, max_soft_tokens=70):
        """Returns each image's prompt text, and the model's inputs."""
        if not images:
            return [], {}
        patches = PATCHES
        if self.model.config.model_type == "gemma4_unified":
            # Its own processor needs torchvision. It merges small patches into these large ones.
            patches = {"patch_size": 12, "pooling_kernel_size": 1}
        inputs = Gemma4ImageProcessorPil(**patches)(
            images, max_soft_tokens=max_soft_tokens, return_tensors="pt"
        )
        counts = inputs.pop("num_soft_tokens_per_image")
        return [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts], dict(inputs)

    def inputs(self, text, images, **options):
        media, inputs = self.image_inputs(images, **options)
        return self.prompt(text, media), inputs

    def logits(self, token_ids, inputs):
        config = self.model.config
        kinds = (token_ids == config.image_token_id) + 2 * (token_ids == config.video_token_id)
        # The masks that `generate` uses. Without them, the unified model's `forward` makes others.
        masks = self.model.create_masks_for_generate(
            config, torch.empty(*token_ids.shape, 1), None, None, None, mm_token_type_ids=kinds
        )
        return self.model(input_ids=token_ids, attention_mask=masks, use_cache=False, **inputs).logits
