"""A faulty checkpoint gives one clear message, and each stage reads only its own weights."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.models import edit_json
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.registry import open_family


@pytest.fixture
def folder(tiny_idefics3, tmp_path):
    """A copy of a tiny checkpoint, which the test may damage."""
    return shutil.copytree(tiny_idefics3, tmp_path / "copy")


def read_tensors(folder):
    # The tensors are cloned, because they map the file that the test then overwrites.
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors")


def load_decoder(folder):
    return open_family(Settings(str(folder))).load_language_model(ReferenceKernels(), 8)


def load_tower(folder):
    family = open_family(Settings(str(folder)))
    return family.load_tower(family.towers[0], ReferenceKernels(), 8)


@pytest.mark.parametrize(
    ("load_stage", "load_other_stage", "dropped_prefixes"),
    [
        (load_decoder, load_tower, ("model.vision_model", "model.connector")),
        (load_tower, load_decoder, ("model.text_model", "lm_head")),
    ],
)
def test_stage_loads_without_the_other_stages_tensors(folder, load_stage, load_other_stage, dropped_prefixes):
    tensors = read_tensors(folder)
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped_prefixes)}
    write_tensors(folder, kept)
    load_stage(folder)
    with pytest.raises(StartupError, match="is missing"):
        load_other_stage(folder)


def test_shape_mismatch_names_the_tensor_and_both_shapes(folder):
    edit_json(folder / "config.json", scale_factor=3)
    message = r"proj\.weight .* \[48, 160\], but config\.json implies \[48, 360\]"
    with pytest.raises(StartupError, match=message):
        load_tower(folder)


@pytest.mark.parametrize(
    ("filename", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.safetensors", lambda data: data + bytes(100), "is damaged"),
        ("config.json", lambda data: data[:-5], "cannot read"),
        (
            "config.json",
            lambda _: b'{"model_type": "electra"}',
            "'electra', which cannot be served through transformers",
        ),
        ("config.json", lambda _: b'{"model_type": "whisper"}', "lacks the field 'd_model'"),
    ],
)
def test_damaged_file_is_reported(folder, filename, damage, message):
    path = folder / filename
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=message):
        load_decoder(folder)


def test_fingerprint_depends_on_the_weights_and_not_on_the_path(tiny_idefics3, folder):
    def fingerprint(folder):
        return open_family(Settings(str(folder))).checkpoint.fingerprint

    assert fingerprint(folder) == fingerprint(tiny_idefics3)
    tensors = read_tensors(folder)
    tensors["lm_head.weight"] += 1
    write_tensors(folder, tensors)
    assert fingerprint(folder) != fingerprint(tiny_idefics3)
