"""Devices and shares of a GPU, for cards that are only described."""

import pytest

from support import families
from triptych.cli.check import check
from triptych.core.errors import StartupError
from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.core.sizes import GIB
from triptych.kernels.cuda import devices
from triptych.models.planning import placement
from triptych.models.planning.memory_plan import gpu_plan
from triptych.models.registry import open_family


@pytest.fixture
def place(tiny_idefics3, monkeypatch):
    def run(free=(40,), only_stage=None, models=1, **flags):
        found = (
            [devices.Device("Device", each * GIB, 40 * GIB) for each in free],
            "" if free else "there is none",
        )
        for module in ("models.planning.placing", "cli.check"):
            monkeypatch.setattr(f"triptych.{module}.find_devices", lambda: found)
        monkeypatch.setattr(placement, "usable_memory", lambda: 64 * GIB)
        settings = Settings(str(tiny_idefics3), **flags)
        return placement.place([(open_family(settings), settings)] * models, only_stage)

    return run


def test_one_share_covers_all_models_and_replicas_and_each_stage_accepts_its_part(place, tiny_idefics3):
    placed = place(models=2, decoder_replicas=2, gpu_memory_utilization=0.5)
    shares = {stage: each.gpu_memory_utilization for stage, each in placed[0].items()}
    assert (shares[TOKENIZER], 2 * shares[ENCODER] + 4 * shares[DECODER]) == (None, pytest.approx(0.5))
    encoder = placed[0][ENCODER]
    needed = sum(gpu_plan(ENCODER, open_family(encoder), encoder).values())
    assert shares[ENCODER] * 40 * GIB == pytest.approx(needed + GIB)
    for stage in (ENCODER, DECODER):
        [again] = place(only_stage=stage, gpu_memory_utilization=shares[stage])
        assert again[stage].gpu_memory_utilization == pytest.approx(shares[stage])


def test_on_a_card_that_others_use_only_what_is_free_is_taken(place, caplog):
    [placed] = place(free=[10])
    assert sum(each.gpu_memory_utilization or 0 for each in placed.values()) == pytest.approx(0.25)
    assert "only its free 10 GiB" in caplog.text


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ({}, ["cuda", "cuda"]),
        ({"free": []}, ["cpu", "cpu"]),
        ({"kernels": "reference"}, ["cpu", "cpu"]),
        ({"encoder_device": "cpu"}, ["cpu", "cuda"]),
        ({"device": "cpu", "encoder_device": "auto"}, ["cuda", "cpu"]),
    ],
)
def test_each_stage_has_its_own_device(place, flags, devices):
    [placed] = place(**flags)
    assert [placed[stage].device for stage in (ENCODER, DECODER)] == devices


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"free": [], "device": "cuda"}, "cannot be cuda: there is none"),
        ({"tensor_parallel_size": 2}, "the number of GPUs is 1"),
        ({"gpu_memory_utilization": 0.02}, r"would fit with --gpu-memory-utilization 0\.0\d"),
        ({"free": [2]}, "would fit with .*--encoder-device cpu"),
        ({"free": [1]}, "would fit with --device cpu$"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(place, flags, problem):
    with pytest.raises(StartupError, match=problem):
        place(**flags)


def test_check_shows_the_cache_that_the_share_leaves(place, tiny_idefics3, capsys):
    place()
    check([Settings(str(tiny_idefics3), gpu_memory_utilization=0.5, encoder_device="cpu")])
    assert "decoder, on the Device: 20 GiB" in capsys.readouterr().out


def test_a_driver_without_a_card_that_torch_can_use_is_no_gpu(monkeypatch):
    monkeypatch.setattr(devices.ctypes, "CDLL", lambda _: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found, problem = devices.find_devices.__wrapped__()
    assert (found, problem) in (([], "this torch was built without CUDA"), ([], "torch finds no GPU"))


def test_the_servers_max_pixels_lowers_the_plan(tmp_path):
    def activations(**processor):
        settings = Settings(str(tmp_path), device="cuda", mm_processor_kwargs=processor)
        return gpu_plan(ENCODER, open_family(settings), settings)["activations"]

    families.save_qwen(tmp_path, "2")
    assert activations() - activations(max_pixels=28 * 28 * 1024) == 2 * 4 * (16384 - 1024) * 13 * 96 * 2
