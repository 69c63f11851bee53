"""The warning that a phone photo will be slow, and the count of operations behind it."""

import json
import pkgutil
import re
from types import SimpleNamespace

import PIL.Image
import pytest
import torch

from support import families, gemma3
from support.models import edit_json
from triptych.core.settings import Settings
from triptych.encoder import photo_time
from triptych.encoder.loading import load_towers
from triptych.kernels.reference import ReferenceKernels
from triptych.models.registry import open_family
from triptych.models.towers.interface import run_to_completion, slice_seqs

PHOTO = SimpleNamespace(
    width=4032, height=3024, cache_key=lambda _: "", decode=lambda: PIL.Image.new("RGB", (1344, 1008))
)
"""A phone photo, whose pixels are fewer so that resizing them is quick."""


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_idefics3):
    return {
        "qwen2": families.save_qwen(tmp_path_factory.mktemp("qwen2"), "2"),
        "qwen2_5": families.save_qwen(tmp_path_factory.mktemp("qwen2_5"), "2_5"),
        "aria": families.save_aria(tmp_path_factory.mktemp("aria")),
        "gemma3": gemma3.save(tmp_path_factory.mktemp("gemma3")),
        "idefics3": tiny_idefics3,
    }


class CountingKernels(ReferenceKernels):
    """Counts the operations of a tower's layers instead of doing them."""

    flops = 0

    def linear(self, x, layer, out, *, add=False):
        is_in_layer = add or layer.activation or layer.out_features == 3 * layer.in_features
        self.flops += 2 * len(x) * layer.weight.numel() * bool(is_in_layer)

    def attention(self, queries, cache, attn_metadata, out, scale=None):
        self.flops += 4 * int(attn_metadata.kv_lens.sum()) * queries.shape[1]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen2", {"max_pixels": 1_000_000}),
        ("qwen2_5", {"size": {"longest_edge": 1_000_000}}),
        ("aria", {}),
        ("aria", {"split_image": True}),
        ("aria", {"split_image": True, "max_image_size": 490}),
        ("gemma3", {"do_pan_and_scan": True}),
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
    ],
)
def test_the_estimate_is_what_the_processor_and_the_tower_really_do(folders, name, overrides):
    family = open_family(Settings(str(folders[name]), mm_processor_kwargs=overrides))
    kernels = CountingKernels()
    tower = family.load_tower(family.towers[0], kernels, 1)
    processor = family.load_processor("image")
    options = processor.resolve_options(overrides, low_detail=False, num_attachments=1)
    for item in processor.layout(PHOTO, options).items:
        pixels = torch.from_numpy(item.preprocess()["pixel_values"])
        for index in range(len(pixels)):
            run_to_completion(tower.encode([slice_seqs({"pixel_values": pixels}, index, 1)]))

    current, *others = pkgutil.resolve_name(family.modalities["image"].photo_costs)(family.checkpoint)
    assert current.flops == pytest.approx(kernels.flops, rel=0.15)
    for other in others:
        processor.resolve_options(other.mm_processor_kwargs, low_detail=False, num_attachments=1)


@pytest.fixture
def warnings(tmp_path, monkeypatch, caplog):
    """Returns the warnings for the published tower of Qwen2.5-VL, at 200 billion operations a second."""
    monkeypatch.setattr(photo_time, "measure_gemm_rate", lambda _: 200e9)
    config = {"model_type": "qwen2_5_vl", "vision_config": {"hidden_size": 1280}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text('{"max_pixels": 12845056}')

    def run(device="cpu", **overrides):
        caplog.clear()
        family = open_family(Settings(str(tmp_path), mm_processor_kwargs=overrides), weights=False)
        photo_time.warn_if_photos_are_slow(family, SimpleNamespace(device=torch.device(device)))
        return caplog.messages

    return run


def test_the_warning_names_the_time_and_a_flag_that_ends_it(warnings):
    [warning] = warnings(min_pixels=5000)
    assert "about 13 minutes" in warning
    assert warning.endswith("about 14 s")
    suggested = json.loads(re.search("--mm-processor-kwargs '(.*)'", warning)[1])
    assert suggested == {"min_pixels": 5000, "max_pixels": 512 * 28 * 28}
    assert not warnings(**suggested)


def test_there_is_no_warning_on_a_gpu_or_under_a_low_limit_of_the_checkpoint(warnings, tmp_path):
    assert not warnings("cuda")
    edit_json(tmp_path / "preprocessor_config.json", max_pixels=1_003_520)
    assert not warnings()


def test_an_encoder_measures_its_cpu_and_warns_only_if_a_flag_can_help(folders, monkeypatch, caplog):
    monkeypatch.setattr(photo_time, "_SLOW_SECONDS", 0)
    for do_pan_and_scan in (False, True):
        overrides = {"do_pan_and_scan": do_pan_and_scan}
        settings = Settings(
            str(folders["gemma3"]),
            device="cpu",
            kernels="reference",
            threads=torch.get_num_threads(),
            mm_processor_kwargs=overrides,
        )
        load_towers(open_family(settings), settings)
        assert ("""'{"do_pan_and_scan": false}'""" in caplog.text) == do_pan_and_scan
