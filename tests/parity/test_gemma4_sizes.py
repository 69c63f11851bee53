"""Gemma 4's published sizes are read as transformers reads them, and build and are planned from headers.

The fields are from transformers' convert_gemma4_weights.py, which wrote the configs. The 12B's are from
copies of its config.json in other engines' tests. The counts are the hub's, which leave out scalars.
"""

import copy
import json
import math

import pytest
import torch
import transformers

from support.gemma4 import FULL, SLIDING
from support.published import sizes
from triptych.core.settings import DECODER, Settings
from triptych.core.sizes import MIB
from triptych.models.layers.rotary import inverse_frequencies
from triptych.models.planning.inspection import inspect
from triptych.models.planning.memory_plan import gpu_plan, host_plan
from triptych.models.planning.transient_memory import stage_transients
from triptych.models.registry import open_family

SMALL = {"hidden_size_per_layer_input": 256, "num_global_key_value_heads": None, "attention_k_eq_v": False}
LARGE = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
SMALL_TOWERS = {"vision_config": {"use_clipped_linears": True}, "audio_config": {}}
LARGE_VISION = sizes(27, 1152, 16, 16, 4304, ..., ..., head_dim=72, standardize=True)
LARGE_TOWERS = {"vision_config": LARGE_VISION, "audio_config": None}
NO_TOWERS = {"model_type": "gemma4_unified", "vision_config": {}, "audio_config": {}}


def gemma4(*values, towers, period=6, **fields):
    layer_types = ([SLIDING] * (period - 1) + [FULL]) * (values[0] // period)
    text = sizes(*values[:-1], 262144, values[-1], layer_types=layer_types, final_logit_softcapping=30.0)
    return {"model_type": "gemma4", "text_config": text | fields} | towers


# fmt: off
PUBLISHED = {
    "E2B": (gemma4(35, 1536, 8, 1, 6144, 131072, towers=SMALL_TOWERS, period=5, num_kv_shared_layers=20,
                   use_double_wide_mlp=True, **SMALL), 5_123_178_051),
    "E4B": (gemma4(42, 2560, 8, 2, 10240, 131072, towers=SMALL_TOWERS, num_kv_shared_layers=18, **SMALL),
            7_996_156_490),
    "12B": (gemma4(48, 3840, 16, 8, 15360, 262144, towers=NO_TOWERS, num_global_key_value_heads=1, **LARGE),
            11_959_730_224),
    "26B-A4B": (gemma4(30, 2816, 16, 8, 2112, 262144, towers=LARGE_TOWERS, num_global_key_value_heads=2,
                       **LARGE, **EXPERTS), 25_805_936_206),
    "31B": (gemma4(60, 5376, 32, 16, 21504, 262144, towers=LARGE_TOWERS, num_global_key_value_heads=4,
                   **LARGE), 31_273_088_876),
}
# fmt: on


def write_headers(folder, name):
    """Writes a size's config and a sparse file of weights. Returns transformers' model, on no device."""
    config, _ = PUBLISHED[name]
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        model = transformers.AutoModelForImageTextToText.from_config(parsed)
    shapes = {name: each.shape for name, each in model.state_dict().items() if name != "lm_head.weight"}
    text = parsed.text_config
    # The published files also have keys and values for the layers that read another's cache.
    for index in range(text.num_hidden_layers - text.num_kv_shared_layers, text.num_hidden_layers):
        layer = text.per_layer_config[index]
        prefix = f"model.language_model.layers.{index}.self_attn"
        weight_shape = (layer.num_key_value_heads * layer.head_dim, text.hidden_size)
        shapes |= {f"{prefix}.{each}_proj.weight": weight_shape for each in "kv"}
        shapes[f"{prefix}.k_norm.weight"] = (layer.head_dim,)
    entries = {}
    end = 0
    for tensor_name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[tensor_name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return model


@pytest.mark.parametrize(
    "name", [name if name == "E2B" else pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED]
)
def test_layers_and_tensors_are_transformers(tmp_path, name):
    expected = write_headers(tmp_path, name).model.language_model
    family = open_family(Settings(str(tmp_path), tensor_parallel_size=2), weights=False)
    findings = inspect(family)
    assert (findings.problems, findings.unexpected) == ([], [])
    assert sum(each.numel for each in family.checkpoint.tensors.values() if each.shape) == PUBLISHED[name][1]

    stored_by_type = {}
    for index, (layer, theirs) in enumerate(zip(family.language_model.layers, expected.layers, strict=True)):
        attention = theirs.self_attn
        if attention.store_full_length_kv:
            stored_by_type[attention.layer_type] = index
        source = stored_by_type[attention.layer_type] if attention.is_kv_shared_layer else None
        assert layer.mixer.kv_source_layer == source
        assert layer.mixer.sliding_window == (attention.sliding_window or 0)
    rotary = type(expected.rotary_emb)(expected.config)
    for rope, layer_type in zip(family.language_model.ropes, (SLIDING, FULL), strict=True):
        inv_freq = inverse_frequencies(rope.parameters, rope.rotary_dim)
        torch.testing.assert_close(inv_freq, getattr(rotary, f"{layer_type}_inv_freq"), rtol=1e-5, atol=0)


def test_the_plan_counts_the_per_layer_table_once_and_on_a_cpu_only_at_the_peak(tmp_path):
    model = write_headers(tmp_path, "E2B").model.language_model
    table_bytes = 2 * model.embed_tokens_per_layer.weight.numel()
    weight_bytes = 2 * model.num_parameters()
    settings = Settings(str(tmp_path))
    family = open_family(settings, weights=False)
    assert host_plan(DECODER, family, settings)["weights"] == pytest.approx(
        weight_bytes - table_bytes, abs=MIB
    )
    transients = {each.purpose: each.num_bytes for each in stage_transients(DECODER, family, settings)}
    assert transients["mapped per-layer embeddings"] == table_bytes

    def first_gpu_bytes(tp_size):
        return gpu_plan(DECODER, family, Settings(device="cuda", tensor_parallel_size=tp_size))["weights"]

    assert first_gpu_bytes(1) == pytest.approx(weight_bytes, abs=MIB)
    sharded = [each for name, each in model.layers.named_parameters() if "_proj." in name]
    assert first_gpu_bytes(1) - first_gpu_bytes(2) == pytest.approx(
        sum(each.numel() for each in sharded), abs=MIB
    )
