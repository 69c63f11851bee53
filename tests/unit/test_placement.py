"""The assignment of devices and GPU memory to stages, on fake GPUs."""

import re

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

GPU_BYTES = 40 * GIB


def use_fake_gpus(monkeypatch, free_gib):
    """Gives the machine 64 GiB of memory, and one GPU for each entry of `free_gib`."""
    gpus = [devices.Device("Device", free_bytes=gib * GIB, total_bytes=GPU_BYTES) for gib in free_gib]
    problem = "" if gpus else "there is none"
    monkeypatch.setattr("triptych.models.planning.machine.find_devices", lambda: (gpus, problem))
    monkeypatch.setattr("triptych.models.planning.machine.usable_memory", lambda: 64 * GIB)


@pytest.fixture
def place(tiny_idefics3, monkeypatch):
    def run(free_gib=(40,), only_stage=None, num_models=1, **flags):
        use_fake_gpus(monkeypatch, free_gib)
        settings = Settings(str(tiny_idefics3), **flags)
        models = [(open_family(settings), settings)] * num_models
        return placement.place(models, only_stage)

    return run


def test_gpu_memory_utilization_is_divided_among_all_models_and_replicas(place):
    stages, _ = place(num_models=2, decoder_replicas=2, gpu_memory_utilization=0.5)
    utilization = {stage: settings.gpu_memory_utilization for stage, settings in stages.items()}
    assert utilization[TOKENIZER] is None
    assert 2 * utilization[ENCODER] + 4 * utilization[DECODER] == pytest.approx(0.5)

    encoder = stages[ENCODER]
    planned_bytes = sum(gpu_plan(ENCODER, open_family(encoder), encoder).values())
    assert utilization[ENCODER] * GPU_BYTES == pytest.approx(planned_bytes + GIB)

    # Each stage places itself again when it starts, and must accept the fraction that it was given.
    for stage in (ENCODER, DECODER):
        [alone] = place(only_stage=stage, gpu_memory_utilization=utilization[stage])
        assert alone[stage].gpu_memory_utilization == pytest.approx(utilization[stage])


def test_only_the_free_memory_of_a_busy_gpu_is_used(place, caplog):
    [stages] = place(free_gib=[10])
    total_utilization = sum(settings.gpu_memory_utilization or 0 for settings in stages.values())
    assert total_utilization == pytest.approx(0.25)
    assert "only its free 10 GiB" in caplog.text


@pytest.mark.parametrize(
    ("flags", "encoder_device", "decoder_device"),
    [
        ({}, "cuda", "cuda"),
        ({"free_gib": []}, "cpu", "cpu"),
        ({"kernels": "reference"}, "cpu", "cpu"),
        ({"encoder_device": "cpu"}, "cpu", "cuda"),
        ({"device": "cpu", "encoder_device": "auto"}, "cuda", "cpu"),
    ],
)
def test_device_is_resolved_for_each_stage(place, flags, encoder_device, decoder_device):
    [stages] = place(**flags)
    assert stages[ENCODER].device == encoder_device
    assert stages[DECODER].device == decoder_device


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"free_gib": [], "device": "cuda"}, "cannot be cuda: there is none"),
        ({"tensor_parallel_size": 2}, "the number of GPUs is 1"),
        ({"gpu_memory_utilization": 0.02}, r"would fit with --gpu-memory-utilization 0\.0\d"),
        ({"free_gib": [2]}, "would fit with .*--encoder-device cpu"),
        ({"free_gib": [1]}, "would fit with --device cpu$"),
    ],
)
def test_impossible_deployment_is_rejected_with_the_reason(place, flags, message):
    with pytest.raises(StartupError, match=message):
        place(**flags)


def test_check_gives_the_spare_gpu_memory_to_the_kv_cache(tiny_idefics3, monkeypatch, capsys):
    use_fake_gpus(monkeypatch, free_gib=[40])
    check([Settings(str(tiny_idefics3), gpu_memory_utilization=0.5, encoder_device="cpu")])
    assert "decoder, on the Device: 20 GiB" in capsys.readouterr().out


@pytest.mark.slow
def test_driver_without_a_usable_gpu_finds_no_devices(monkeypatch):
    monkeypatch.setattr(devices.ctypes, "CDLL", lambda _: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpus, problem = devices.find_devices.__wrapped__()
    assert gpus == []
    assert re.match("this torch was built without CUDA|torch .* says: ", problem)


def test_torchs_own_reason_is_shown(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old\n(found version 12040).")

    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.init", init)
    with pytest.raises(SystemExit, match=r"CUDA 13.0, says: .* too old \(found version 12040"):
        devices._query_devices()


def test_max_pixels_lowers_the_encoders_planned_activations(tmp_path):
    def activation_bytes(**processor_kwargs):
        settings = Settings(str(tmp_path), device="cuda", mm_processor_kwargs=processor_kwargs)
        return gpu_plan(ENCODER, open_family(settings), settings)["activations"]

    families.save_qwen(tmp_path, "2")
    saved_bytes = activation_bytes() - activation_bytes(max_pixels=28 * 28 * 1024)
    saved_patches = 4 * (16384 - 1024)
    # A patch has 15 buffers of 96 two-byte values, and the plan for a GPU doubles them.
    assert saved_bytes == saved_patches * 15 * 96 * 2 * 2
