"""Small random checkpoints of the large families, in their published layouts, with their oracles.

An oracle's `inputs(text, images)` is what its model takes for one user's turn: the images, then the text.
"""

import io
import json
import re

import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.aria.image_processing_pil_aria import AriaImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support.models import TINY_TEXT, edit_json, save_random

VOCAB_SIZE = 288
TEXT = TINY_TEXT | {"hidden_size": 64, "intermediate_size": 96, "vocab_size": VOCAB_SIZE, "eos_token_id": 2}
_TEMPLATE = """{% for turn in messages %}<|im_start|>{{ turn.role }}
{% for part in turn.content %}{{ "IMAGE" if part.type == "image" else part.text }}{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant{{ "\\n" }}"""


def save_tokenizer(folder, specials, image_placeholder=None):
    """Saves a tokenizer with a token for each byte, and returns the ids of `specials`."""
    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: index for index, name in enumerate(names)}, [])
    )
    bytewise.pre_tokenizer = ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, unk_token=names[0], bos_token=names[1], eos_token=names[2]
    )
    tokenizer.add_tokens(specials, special_tokens=True)
    tokenizer.chat_template = image_placeholder and _TEMPLATE.replace("IMAGE", image_placeholder)
    if "<|video_pad|>" in specials:
        video = f'"{image_placeholder.replace("image", "video")}" if part.type == "video" else part.text'
        tokenizer.chat_template = tokenizer.chat_template.replace("part.text", video)
    tokenizer.save_pretrained(folder)
    return tokenizer.convert_tokens_to_ids(specials)


def edit_names(folder, *renames):
    tensors = load_file(folder / "model.safetensors")
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_qwen(folder, generation, **vision_fields):
    """Saves a Qwen-VL with the flat config and the tensor names that were published."""
    names = [
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|box_start|>",
        "<|box_end|>",
        "<|video_pad|>",
    ]
    start, end, image, *_, video = save_tokenizer(
        folder, names, "<|vision_start|><|image_pad|><|vision_end|>"
    )
    vision = {"depth": 3, "num_heads": 4, "embed_dim": 96, "hidden_size": 64, "mlp_ratio": 2}
    if generation == "2_5":
        vision = {
            "depth": 3,
            "num_heads": 2,
            "hidden_size": 48,
            "out_hidden_size": 64,
            "intermediate_size": 60,
        }
        vision |= {"fullatt_block_indexes": [1], "window_size": 56}
    config = TEXT | {
        "vision_config": vision | vision_fields,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "rope_theta": 100.0,
        "rms_norm_eps": 1e-6,
        "sliding_window": 8,
        "use_sliding_window": False,
        "bos_token_id": 1,
    }
    config |= {
        "image_token_id": image,
        "video_token_id": video,
        "vision_start_token_id": start,
        "vision_end_token_id": end,
    }
    name = "Qwen2_5_VL" if generation == "2_5" else "Qwen2VL"
    built = getattr(transformers, f"{name}Config")(**json.loads(json.dumps(config)))
    save_random(getattr(transformers, f"{name}ForConditionalGeneration"), built, folder)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": built.model_type}))
    edit_names(folder, (r"^model\.visual", "visual"), (r"^model\.language_model", "model"))
    (folder / "preprocessor_config.json").write_text('{"min_pixels": 3136, "max_pixels": 12845056}')
    return folder


def save_aria(folder):
    [*_, image] = save_tokenizer(
        folder, ["<fim_prefix>", "<fim_suffix>", "<|img|>"], "<fim_prefix><|img|><fim_suffix>"
    )
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AriaConfig(
        text_config=TEXT
        | {"model_type": "aria_text"}
        | {"intermediate_size": 24, "moe_num_experts": 8, "moe_topk": 3, "num_key_value_heads": 4},
        vision_config=transformers.Idefics3VisionConfig(**vision, image_size=980, patch_size=14),
        image_token_index=image,
    )
    save_random(transformers.AriaForConditionalGeneration, config, folder)
    AriaImageProcessorPil().save_pretrained(folder)
    return folder


def as_arias_authors_saved_it(folder):
    edit_names(
        folder,
        (r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
        (r"cross_attn\.layer_norm_kv", "cross_attn.ln_kv"),
        (r"projector\.layer_norm", "projector.ln_ffn"),
        (r"feed_forward", "ffn"),
    )
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"] | {
        "model_type": "aria_moe_lm",
        "moe_intermediate_size": 24,
        "intermediate_size": 200,
    }
    edit_json(
        folder / "config.json",
        text_config=text,
        vision_config=config["vision_config"] | {"model_type": "aria_vision_model"},
    )
    return folder


class Oracle:
    def __init__(self, folder):
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.model = self.load(folder)

    def load(self, folder):
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"]
        return model

    def prompt(self, text, images):
        return self.tokenizer.encode(
            f"<|im_start|>user\n{''.join(images)}{text}<|im_end|>\n<|im_start|>assistant\n"
        )

    @torch.no_grad()
    def logprobs(self, text, images, output, **options):
        """Returns the log-probabilities at each output position, and the prompt's length."""
        prompt, inputs = self.inputs(text, [Image.open(io.BytesIO(each)) for each in images], **options)
        logits = self.logits(torch.tensor([prompt + output[:-1]]), inputs)
        return logits[0, len(prompt) - 1 :].log_softmax(1), len(prompt)

    def logits(self, token_ids, inputs):
        return self.model(input_ids=token_ids, **inputs).logits


class QwenOracle(Oracle):
    def inputs(self, text, images):
        processor = Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=12845056)
        inputs = processor(images, return_tensors="pt") if images else {}
        pads = ("<|image_pad|>" * int(grid.prod() // 4) for grid in inputs.get("image_grid_thw", ()))
        return self.prompt(text, [f"<|vision_start|>{each}<|vision_end|>" for each in pads]), inputs

    def logits(self, token_ids, inputs):
        kinds = (token_ids == self.model.config.image_token_id).int()
        kinds += 2 * (token_ids == self.model.config.video_token_id)
        self.model.model.rope_deltas = None
        return self.model(input_ids=token_ids, mm_token_type_ids=kinds, **inputs).logits

    def round_its_cache_to_fp8(self):
        def attend(module, queries, keys, values, *others, **options):
            keys, values = (each.to(torch.float8_e4m3fn).float() for each in (keys, values))
            return sdpa_attention_forward(module, queries, keys, values, *others, **options)

        transformers.AttentionInterface.register("rounded", attend)
        self.model.model.language_model.config._attn_implementation = "rounded"


class AriaOracle(Oracle):
    def inputs(self, text, images, **options):
        if not images:
            return self.prompt(text, []), {}
        inputs = AriaImageProcessorPil()(images, return_tensors="pt", **options)
        tokens = int(inputs.pop("num_crops")) * {490: 128, 980: 256}[inputs["pixel_values"].shape[-1]]
        return self.prompt(text, [f"<fim_prefix>{'<|img|>' * tokens}<fim_suffix>"] * len(images)), inputs
