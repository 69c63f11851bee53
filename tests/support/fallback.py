"""Small random checkpoints of models that have no native family, in their published layouts, with oracles."""

import importlib
import json
import sys
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.pixtral import image_processing_pil_pixtral

from support import families
from support.models import edit_json, randomize, save_random

TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAVA_NAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.", ""),
    (r"^lm_head", "language_model.lm_head"),
)
"""From transformers' names to those that LLaVA, Mistral 3 and InternVL were published with."""
_REMOTE_CODE = "raise SystemExit('code from the checkpoint was run')\n"


def save_text(folder, model_type, **fields):
    """Saves a text model as transformers does."""
    families.save_tokenizer(folder, [], "none")
    tokens = {"bos_token_id": 1, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **families.TEXT | tokens | fields)
    model = save_random(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, folder)
    # Tied embeddings of the usual size would make the model repeat its last token.
    model.get_input_embeddings().weight.data *= 0.2
    model.save_pretrained(folder)
    return folder


def _save(folder, config, renames, **files):
    """Saves random weights for a config as it is written, and each further keyword as a JSON file."""
    built = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    torch.manual_seed(0)
    # As the published ones do, it has a head of its own, even where transformers' config says to tie it.
    built.tie_word_embeddings = False
    model = randomize(transformers.AutoModelForImageTextToText.from_config(built))
    model.save_pretrained(folder, save_original_format=not renames)
    families.edit_names(folder, *renames)
    for name, content in (files | {"config": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def save_llava(folder):
    """Like LLaVA-1.5's, its tokenizer adds a BOS token that its template does not write."""
    [image] = families.save_tokenizer(folder, ["<image>"], "<image>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, bos_token="<|endoftext|>", add_bos_token=True
    )
    tokenizer.save_pretrained(folder)
    config = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "image_token_index": image,
        "text_config": families.TEXT | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14},
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
        "tie_word_embeddings": False,
    }
    return _save(
        folder,
        config,
        (*_LLAVA_NAMES, (r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")),
        preprocessor_config={
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 56},
            "crop_size": {"height": 56, "width": 56},
        },
        processor_config={
            "processor_class": "LlavaProcessor",
            "patch_size": 14,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    )


def save_mistral3(folder):
    """Its language model has a sliding window."""
    [image, *_] = families.save_tokenizer(folder, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]")
    config = {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "image_token_index": image,
        "spatial_merge_size": 2,
        "multimodal_projector_bias": False,
        "vision_feature_layer": -1,
        "text_config": families.TEXT
        | {"model_type": "mistral", "head_dim": 24, "rope_theta": 100.0, "sliding_window": 40},
        "vision_config": TOWER
        | {"model_type": "pixtral", "head_dim": 16, "image_size": 112, "patch_size": 14},
    }
    return _save(
        folder,
        config,
        _LLAVA_NAMES,
        preprocessor_config={
            "image_processor_type": "PixtralImageProcessorFast",
            "size": {"longest_edge": 112},
            "patch_size": 14,
        },
        processor_config={"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
    )


def save_internvl(folder):
    tokens = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    [_, _, image, _] = families.save_tokenizer(folder, list(tokens.values()), "<IMG_CONTEXT>")
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=tokens)
    config = {
        "model_type": "internvl",
        "architectures": ["InternVLForConditionalGeneration"],
        "image_token_id": image,
        "downsample_ratio": 0.5,
        "image_seq_length": 4,
        "text_config": families.TEXT | {"model_type": "qwen2"},
        "vision_config": TOWER
        | {
            "model_type": "internvl_vision",
            "image_size": [56, 56],
            "patch_size": [14, 14],
            "attention_bias": True,
        },
        "tie_word_embeddings": False,
    }
    return _save(
        folder,
        config,
        _LLAVA_NAMES,
        preprocessor_config={
            "image_processor_type": "GotOcr2ImageProcessorFast",
            "size": {"height": 56, "width": 56},
            "crop_to_patches": False,
            "max_patches": 6,
        },
        processor_config={"processor_class": "InternVLProcessor", "image_seq_length": 4},
    )


def save_paddleocr_vl(folder):
    """As published, its config is flat and names code in the checkpoint."""
    names = ["<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"]
    start, image, end = families.save_tokenizer(folder, names, "".join(names))
    edit_json(folder / "tokenizer_config.json", image_token=names[1])
    (folder / "remote.py").write_text(_REMOTE_CODE)
    config = families.TEXT | {
        "model_type": "paddleocr_vl",
        "architectures": ["PaddleOCRVLForConditionalGeneration"],
        "auto_map": {
            "AutoConfig": "remote.Config",
            "AutoModel": "remote.Model",
            "AutoModelForCausalLM": "remote.Model",
        },
        "head_dim": 32,
        "rope_theta": 100,
        "rope_scaling": {"mrope_section": [4, 6, 6], "rope_type": "default", "type": "default"},
        "sliding_window": None,
        "tie_word_embeddings": False,
        "image_token_id": image,
        "vision_start_token_id": start,
        "vision_end_token_id": end,
        "vision_config": TOWER
        | {"model_type": "paddleocr_vl", "image_size": 56, "patch_size": 14, "spatial_merge_size": 2},
    }
    return _save(
        folder,
        config,
        (
            (r"^model\.projector", "mlp_AR"),
            (r"^model\.visual", "visual"),
            (r"^model\.language_model", "model"),
        ),
        preprocessor_config={
            "auto_map": {"AutoImageProcessor": "remote.Images", "AutoProcessor": "remote.Processor"},
            "image_processor_type": "PaddleOCRVLImageProcessor",
            "processor_class": "PaddleOCRVLProcessor",
            "min_pixels": 3136,
            "max_pixels": 28224,
            "patch_size": 14,
            "merge_size": 2,
            "temporal_patch_size": 1,
        },
    )


def save_deepseek_ocr2(folder):
    """Its tower's learned queries fix the sizes of its crops, so an image has 257 tokens or more."""
    [image] = families.save_tokenizer(folder, ["<image>"], "<image>")
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    sam = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 2, "global_attn_indexes": [1]}
    config = {
        "model_type": "deepseek_ocr2",
        "image_token_id": image,
        "text_config": families.TEXT | experts | {"mlp_layer_types": ["dense", "sparse"]},
        "vision_config": {
            "sam_config": sam | {"output_channels": 8, "downsample_channels": [16, 32]},
            "encoder_config": TOWER | {"num_key_value_heads": 1, "vocab_size": 8},
        },
    }
    return _save(
        folder, config, (), preprocessor_config={"image_processor_type": "DeepseekOcr2ImageProcessor"}
    )


def save_muse_glimmer(folder):
    names = ["<|patch|>", "<|image_start|>", "<|image_end|>"]
    image, *_ = families.save_tokenizer(folder, names, names[0])
    config = {
        "model_type": "muse_glimmer",
        "image_token_id": image,
        "out_hidden_size": 128,
        "projector_hidden_size": 48,
        "text_config": families.TEXT
        | {"num_hidden_layers": 4, "head_dim": 16, "sliding_window": 20, "bos_token_id": 1},
        "vision_config": TOWER | {"pos_emb_height": 4, "pos_emb_width": 4},
    }
    images = {"image_processor_type": "MuseGlimmerImageProcessor", "max_image_tokens": 12}
    return _save(folder, config, (), processor_config={"image_processor": images})


class ProcessorOracle(families.Oracle):
    """transformers' model, with the inputs that its own processor makes of the rendered chat template."""

    def __init__(self, folder):
        super().__init__(folder)
        self.processor = self.load_processor(folder)

    def load(self, folder):
        return transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False
        )

    def load_processor(self, folder):
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def inputs(self, text, images):
        content = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": text}]
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self.tokenizer.chat_template,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        for name in ("attention_mask", "token_type_ids", "mm_token_type_ids"):
            inputs.pop(name, None)
        return inputs.pop("input_ids")[0].tolist(), inputs


class Mistral3Oracle(ProcessorOracle):
    def load_processor(self, folder):
        package = "transformers.models.pixtral"
        with mock.patch.dict(
            sys.modules, {f"{package}.image_processing_pixtral": image_processing_pil_pixtral}
        ):
            processor_class = importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
        images = image_processing_pil_pixtral.PixtralImageProcessorPil.from_pretrained(folder)
        return processor_class(images, self.tokenizer, patch_size=14, spatial_merge_size=2)


class InternVLOracle(ProcessorOracle):
    def load_processor(self, folder):
        images = transformers.GotOcr2ImageProcessorPil.from_pretrained(folder)
        # It demands a video processor, which needs torchvision.
        with mock.patch.object(transformers.InternVLProcessor, "check_argument_for_proper_class"):
            return transformers.InternVLProcessor(images, self.tokenizer, image_seq_length=4)


class PaddleOcrOracle(ProcessorOracle):
    logits = families.QwenOracle.logits


class MuseGlimmerOracle(ProcessorOracle):
    """Sizes and patches come from transformers' image processor, and only the resampling from Pillow."""

    def load_processor(self, folder):
        missing = dict.fromkeys(
            ("torchvision", "torchvision.transforms", "torchvision.transforms.v2"), mock.MagicMock()
        )
        with mock.patch.dict(sys.modules, missing):
            return importlib.import_module("transformers.models.muse_glimmer.image_processing_muse_glimmer")

    def inputs(self, text, images):
        patches, grids, texts = [], [], []
        for image in images:
            height, width = self.processor.smart_resize(image.height, image.width, 28, 12)
            resized = image.convert("RGB").resize((width, height), Image.Resampling.LANCZOS)
            pixels = torch.tensor(np.array(resized)).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
            flat, rows, columns = self.processor.MuseGlimmerImageProcessor.patchify(None, pixels, 14, 2)
            patches.append(flat[0])
            grids.append([1, rows, columns])
            texts.append(f"<|image_start|>{'<|patch|>' * (rows * columns // 4)}<|image_end|>")
        inputs = {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)} if images else {}
        return self.prompt(text, texts), inputs
