"""What makes a start quick changes no answer: short warm-up passes, and a tokenizer without torch."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers.models
from safetensors.torch import load_file, save_file

from support import torchless_tokenizer
from support.cases import CASES
from support.encoding import InProcessEncoder
from support.in_process import Stages
from triptych.core.errors import StartupError
from triptych.core.prompt import WARM_UP_KEY_PREFIX
from triptych.core.settings import Settings
from triptych.encoder.loading import load_towers
from triptych.models.registry import open_family
from triptych.models.towers.interface import run_to_completion
from triptych.models.towers.warm_up import WarmUpTower
from triptych.tokenizer.readiness import Readiness, _make_cheap


def test_warm_up_pass_is_short_and_leaves_a_suspended_pass_alone(tiny_idefics3, cpu_kernels):
    tower = InProcessEncoder(open_family(Settings(str(tiny_idefics3))), cpu_kernels).tower
    inputs = {"pixel_values": torch.randn_like(tower.dummy_inputs(largest=False)["pixel_values"])}
    [expected] = run_to_completion(tower.encode([inputs]))

    warm_up_pass = WarmUpTower(tower).encode([inputs])
    real_pass = tower.encode([inputs])
    next(warm_up_pass)
    next(real_pass)
    [warm_up_embeddings] = run_to_completion(warm_up_pass)
    assert torch.equal(run_to_completion(real_pass)[0], expected)
    assert warm_up_embeddings.shape == expected.shape
    assert not torch.allclose(warm_up_embeddings, expected)


def test_warm_up_finds_a_bad_weight_in_the_last_layer_of_a_tower(tiny_idefics3, tmp_path):
    folder = shutil.copytree(tiny_idefics3, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    name = max(name for name in tensors if "vision_model.encoder" in name and name.endswith("fc2.weight"))
    tensors[name][-1, -1] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    settings = Settings(str(folder), device="cpu")
    with pytest.raises(StartupError, match="the embeddings are not finite"):
        load_towers(open_family(settings), settings)


@pytest.mark.parametrize("model", ["tiny_idefics3", "tiny_whisper"])
def test_warm_up_request_shares_no_key_with_a_real_one(request, cpu_kernels, model):
    tokenizer = Stages(request.getfixturevalue(model), cpu_kernels).tokenizer
    no_stage = SimpleNamespace(is_configured=False)
    pipeline = SimpleNamespace(encoders=no_stage, decoders=no_stage)
    readiness = Readiness(tokenizer.served, tokenizer.input_processor, pipeline, pooling=None)
    real = readiness._build_request(with_media=True)
    cheap = _make_cheap(real)
    [item] = cheap.media
    [span] = cheap.prompt.spans
    assert span.key == item.key == WARM_UP_KEY_PREFIX + real.media[0].key


@pytest.mark.slow
def test_every_native_family_prepares_the_same_request_without_torch(folders, tiny_idefics3):
    by_model_type = {}
    for folder in (tiny_idefics3, *(folders[name] for name in CASES)):
        family = open_family(Settings(str(folder)))
        if not family.is_fallback and "audio" not in family.modalities:
            by_model_type[family.checkpoint.config["model_type"]] = folder
    command = [sys.executable, "-m", torchless_tokenizer.__name__, *by_model_type.values()]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == list(map(torchless_tokenizer.digest, by_model_type.values()))


@pytest.mark.slow
def test_one_scan_of_transformers_finds_every_model():
    code = """
from triptych.tokenizer.main import import_transformers
import_transformers()
import transformers.models
from transformers.utils.import_utils import create_import_structure_from_path
print(create_import_structure_from_path.cache_info().hits, *transformers.models.__all__)
"""
    num_cache_hits, *names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert int(num_cache_hits) > 0
    assert set(names) == set(transformers.models.__all__)
