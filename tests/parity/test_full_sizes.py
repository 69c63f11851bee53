"""Each published model builds from its config alone, with its known number of parameters."""

import json
import math
import re

import pytest
import torch
import transformers

from support import deepseek, voxtral
from triptych.core.settings import Settings
from triptych.models.planning.inspection import inspect
from triptych.models.registry import open_family

SIGLIP = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "patch_size": 14,
}


def text(layers, hidden, heads, kv_heads, intermediate, vocabulary):
    names = (
        "num_hidden_layers",
        "hidden_size",
        "num_attention_heads",
        "num_key_value_heads",
        "intermediate_size",
        "vocab_size",
    )
    return dict(zip(names, (layers, hidden, heads, kv_heads, intermediate, vocabulary), strict=True))


def native(name, **fields):
    config = getattr(transformers, f"{name}Config")(**fields)
    return config.to_dict(), dict(
        getattr(transformers, f"{name}ForConditionalGeneration")(config).named_parameters()
    )


def qwen2():
    return native("Qwen2VL", text_config=text(28, 3584, 28, 4, 18944, 152064))


def qwen2_5():
    vision = {"hidden_size": 1280, "intermediate_size": 3456, "out_hidden_size": 8192}
    return native("Qwen2_5_VL", text_config=text(80, 8192, 64, 8, 29568, 152064), vision_config=vision)


def aria():
    experts = {"moe_num_experts": 64, "moe_topk": 6}
    vision = SIGLIP | {"model_type": "idefics3_vision", "image_size": 980}
    return native("Aria", text_config=text(28, 2560, 20, 20, 1664, 100352) | experts, vision_config=vision)


def gemma3():
    language = text(62, 5376, 32, 16, 21504, 262208) | {"head_dim": 128, "sliding_window": 1024}
    vision = SIGLIP | {"image_size": 896, "vision_use_head": False}
    return native("Gemma3", text_config=language, vision_config=vision)


def voxtral_realtime():
    return native("VoxtralRealtime")


def deepseek_vl2():
    language = text(27, 2048, 16, 16, 10944, 102400) | {"first_k_dense_replace": 1, "q_lora_rank": None}
    language |= {
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    }
    tensors = transformers.DeepseekV2ForCausalLM(transformers.DeepseekV2Config(**language)).state_dict()
    for name in [each for each in tensors if ".experts." in each]:
        stacked = tensors.pop(name)
        kind = name.rpartition(".")[2]
        parts = (
            {"gate_proj": stacked[0, :1408], "up_proj": stacked[0, 1408:]}
            if "gate_up" in kind
            else {kind: stacked[0]}
        )
        tensors |= {
            name.replace(kind, f"{index}.{part}.weight"): each
            for index in range(64)
            for part, each in parts.items()
        }
    vision = transformers.SiglipVisionModel(
        transformers.SiglipVisionConfig(**SIGLIP, image_size=384)
    ).state_dict()
    vision = {re.sub(r"\bhead\.", "attn_pool.", name): each for name, each in vision.items()}
    shapes = {"0.weight": (2048, 4608), "0.bias": (2048,), "2.weight": (2048, 2048), "2.bias": (2048,)}
    projector = {f"projector.layers.{name}": torch.empty(shape) for name, shape in shapes.items()}
    projector |= {"image_newline": torch.empty(2048), "view_seperator": torch.empty(2048)}
    # As in the published config.
    del language["vocab_size"]
    config = {"model_type": "deepseek_vl_v2", "language_config": language, "vision_config": {}}
    return config, deepseek.published_names(tensors, vision, projector)


@pytest.mark.parametrize(
    ("build", "parameters"),
    [
        (qwen2, 8_291_375_616),
        (qwen2_5, 73_410_777_344),
        (aria, 25_307_311_216),
        (deepseek_vl2, 16_148_349_504),
        (gemma3, 27_432_406_640),
        (voxtral_realtime, 4_429_679_360),
    ],
)
def test_every_tensor_is_asked_for_in_its_shape(tmp_path, build, parameters):
    with torch.device("meta"):
        config, tensors = build()
        header = json.dumps(
            {
                name: {"dtype": "BF16", "shape": each.shape, "data_offsets": [0, 0]}
                for name, each in tensors.items()
            }
        )
        (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode())
        (tmp_path / "config.json").write_text(json.dumps(config))
        voxtral.write_tekken(tmp_path)
        findings = inspect(family := open_family(Settings(str(tmp_path))))
    assert (findings.problems, findings.unexpected) == ([], [])
    unused = [each.numel for name, each in family.checkpoint.tensors.items() if name not in findings.shapes]
    assert sum(map(math.prod, findings.shapes.values())) + sum(unused) == parameters
