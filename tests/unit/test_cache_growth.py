"""A CPU's default KV cache grows to hold the model's largest picture, where memory allows."""

import json

import pytest
import torch
from safetensors.torch import save_file

from support import qwen3_vl
from support.plans import required_bytes
from support.published import PUBLISHED
from triptych.core.settings import DECODER, Settings
from triptych.core.sizes import GIB
from triptych.models.planning import placement
from triptych.models.planning.kv_cache_memory import kv_cache_bytes, kv_cache_tokens
from triptych.models.registry import open_family


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Places a published config, and returns its family and its stages' settings."""
    qwen3_vl.save_tokenizer_and_processor(tmp_path)
    save_file({"model.norm.weight": torch.ones(1)}, tmp_path / "model.safetensors")

    def run(name="Qwen3-VL-2B", memory=64 * GIB, only_stage=None, **flags):
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name][0]))
        monkeypatch.setattr("triptych.models.planning.machine.usable_memory", lambda: memory)
        settings = Settings(str(tmp_path), device="cpu", **flags)
        family = open_family(settings, weights=False)
        [stages] = placement.place([(family, settings)], only_stage)
        return family, stages

    return run


@pytest.mark.parametrize("only_stage", [None, DECODER])
def test_the_largest_picture_and_a_question_fit(place, only_stage):
    family, stages = place(only_stage=only_stage)
    assert stages[DECODER].kv_cache_memory_bytes == 4 * GIB
    assert kv_cache_tokens(family, stages[DECODER], 4 * GIB) >= 16384 + 2048


@pytest.mark.parametrize(("spare_gib", "num_replicas", "cache_gib"), [(0, 1, 1), (2, 1, 2), (2, 2, 1.5)])
def test_the_caches_take_half_of_the_spare_memory_at_most(place, spare_gib, num_replicas, cache_gib):
    family, stages = place(kv_cache_memory_bytes=GIB)
    planned_bytes = required_bytes(family, stages[DECODER], [*stages, *[DECODER] * (num_replicas - 1)])
    _, stages = place(memory=planned_bytes + spare_gib * GIB, decoder_replicas=num_replicas)
    assert stages[DECODER].kv_cache_memory_bytes == cache_gib * GIB


@pytest.mark.parametrize(
    "flags",
    [
        {"kv_cache_memory_bytes": GIB},
        {"max_model_len": 4096},
        {"limit_mm_per_prompt": {"image": 0}},
        {"name": "Qwen3-0.6B"},
    ],
)
def test_a_cache_that_is_given_or_large_enough_stays(place, flags):
    family, stages = place(**flags)
    assert kv_cache_bytes(family, stages[DECODER]) == GIB
