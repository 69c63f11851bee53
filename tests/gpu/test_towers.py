"""Small random towers on the GPU back end, against the reference one."""

import pytest
import torch

from support.gpu_models import SAVERS
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.encoder.loading import load_tower
from triptych.kernels.cuda.backend import CudaKernels
from triptych.kernels.reference import ReferenceKernels
from triptych.models.planning.memory_plan import gpu_plan
from triptych.models.registry import open_family
from triptych.models.towers.interface import TowerStreamState

# Padding rows compute on whatever their memory holds.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save(tmp_path_factory.mktemp(name)) for name, save in SAVERS.items()}


def assert_as_exact_as_torch(attention, compute):
    """flash-attn needs 16 bits, in which the error may be twice that of the reference back end."""
    exact, dtype = compute(ReferenceKernels()), torch.float32 if attention == "triton" else torch.float16
    errors = [(compute(each(dtype)).cpu() - exact).abs().max() for each in (CudaKernels, ReferenceKernels)]
    assert errors[0] < 1e-4 + 2 * errors[1]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen2_5", (1, 3, 84, 56)),
        ("aria", None),
        ("deepseek", None),
        ("idefics3", (2, 3, 32, 32)),
        ("whisper", None),
    ],
)
def test_a_tower_gives_the_references_embeddings(attention, folders, name, shape):
    family = open_family(Settings(str(folders[name])))
    tiles = torch.randn(shape or (1, *family.load_tower(family.towers[0], ReferenceKernels(), 64).tile_shape))
    if name == "aria":
        tiles[:, 3, 50:] = tiles[:, 3, :, 70:] = 0
    assert_as_exact_as_torch(
        attention, lambda kernels: family.load_tower(family.towers[0], kernels, 64).encode(tiles)
    )


def test_streams_take_no_more_than_is_planned(attention, folders, monkeypatch):
    settings = Settings(str(folders["voxtral"]), device="cuda", dtype="float16")
    family, kernels, taken = open_family(settings), CudaKernels(torch.float16), []
    monkeypatch.setattr(
        kernels, "allocate_kv_cache", lambda spec, blocks: taken.append(blocks * kernels.block_bytes(spec))
    )
    family.load_streaming_tower(family.towers[0], kernels, 2048, settings.max_encoder_streams)
    assert taken[0] <= gpu_plan("encoder", family, settings)["--max-encoder-streams"]


def test_a_tower_of_streams(attention, folders):
    tiles, family = torch.randn(3, 3, 8, 128), open_family(Settings(str(folders["voxtral"])))

    def encode(kernels):
        tower, first, second = (
            family.load_streaming_tower(family.towers[0], kernels, 12, 6),
            TowerStreamState(5),
            TowerStreamState(2),
        )
        return torch.cat([tower.encode(each, [first, first, second]) for each in tiles])

    assert_as_exact_as_torch(attention, encode)


@pytest.mark.triton
def test_an_encoder_starts_without_room_for_its_largest_picture_but_not_without_its_weights(
    pretend, folders, caplog
):
    settings = Settings(str(folders["qwen2_5"]), device="cuda", dtype="float16", gpu_memory_utilization=0.1)
    pretend.largest_tensor = 2**20
    load_tower(open_family(settings), settings)
    assert "the largest inputs will fail" in caplog.text
    pretend.largest_tensor = 100
    with pytest.raises(
        StartupError, match=r"encoder does not fit.*too much\); raise --gpu-memory-utilization"
    ):
        load_tower(open_family(settings), settings)
