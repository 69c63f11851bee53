"""A faulty checkpoint is one clear message, and each service reads only its own weights."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.models import edit_json
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.registry import open_family


@pytest.fixture
def copy(tiny_idefics3, tmp_path):
    return shutil.copytree(tiny_idefics3, tmp_path / "copy")


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def load_decoder(folder):
    return open_family(Settings(str(folder))).load_language_model(ReferenceKernels(), 8)


def load_tower(folder):
    return open_family(Settings(str(folder))).load_tower(ReferenceKernels(), 8)


@pytest.mark.parametrize(
    ("load", "other", "dropped"),
    [
        (load_decoder, load_tower, ("model.vision_model", "model.connector")),
        (load_tower, load_decoder, ("model.text_model", "lm_head")),
    ],
)
def test_a_service_needs_none_of_the_others_tensors(copy, load, other, dropped):
    edit_tensors(
        copy, lambda tensors: {name: each for name, each in tensors.items() if not name.startswith(dropped)}
    )
    load(copy)
    with pytest.raises(StartupError, match="is missing"):
        other(copy)


def test_a_shape_that_the_config_contradicts_is_named(copy):
    edit_json(copy / "config.json", scale_factor=3)
    with pytest.raises(
        StartupError, match=r"proj\.weight .* \[48, 160\], but config\.json implies \[48, 360\]"
    ):
        load_tower(copy)


@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("model.safetensors", lambda data: data[:-100], "cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.safetensors", lambda data: data + bytes(100), "is damaged"),
        ("config.json", lambda data: data[:-5], "cannot read"),
        ("config.json", lambda _: b'{"model_type": "bert"}', "'bert'; supported: aria, "),
        ("config.json", lambda _: b'{"model_type": "whisper"}', "lacks the field 'd_model'"),
    ],
)
def test_a_damaged_file_is_named(copy, name, damage, problem):
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(StartupError, match=problem):
        load_decoder(copy)


def test_identity_follows_the_weights_and_not_the_path(tiny_idefics3, copy):
    def fingerprint(folder):
        return open_family(Settings(str(folder))).checkpoint.fingerprint

    assert fingerprint(copy) == fingerprint(tiny_idefics3)
    edit_tensors(copy, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1})
    assert fingerprint(copy) != fingerprint(tiny_idefics3)
