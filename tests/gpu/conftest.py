"""These tests run twice: on a fake GPU with Triton's interpreter, and under `make test-gpu` on a real one.

They need no network and, but for those of the servers, only torch, Triton and transformers.
"""

import sys

import pytest
import torch

from support.triton_mode import IS_REAL_GPU

# Triton's interpreter has no bfloat16.
DTYPES = ["float32", "float16", "bfloat16"] if IS_REAL_GPU else ["float32", "float16"]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Saves a checkpoint of `gpu_models` at first use, or skips the test if transformers lacks it."""
    from support.gpu_models import SAVERS

    class Folders(dict):
        def __missing__(self, name):
            try:
                # Checkpoints are saved on the host, even if a fake GPU is active.
                with torch.random.fork_rng(devices=[]), torch._C.DisableTorchFunction():
                    torch.manual_seed(0)
                    self[name] = SAVERS[name](tmp_path_factory.mktemp(name))
            except (AttributeError, ImportError) as error:
                if "transformers" not in str(error):
                    raise
                pytest.skip(f"{name}: {error}")
            return self[name]

    return Folders()


@pytest.fixture
def fake_gpu(monkeypatch):
    """An active FakeGpu, with flash-attn hidden."""
    from support.fake_gpu import use_fake_gpu

    monkeypatch.setitem(sys.modules, "flash_attn", None)
    torch.manual_seed(0)
    with use_fake_gpu() as gpu:
        yield gpu


@pytest.fixture(
    params=[pytest.param("fake", marks=pytest.mark.triton), pytest.param("real", marks=pytest.mark.gpu)]
)
def gpu(request):
    """Runs a test on the FakeGpu, which it returns, and on a real GPU, for which it returns None."""
    if request.param == "fake":
        return request.getfixturevalue("fake_gpu")
    if not IS_REAL_GPU:
        pytest.skip("needs a GPU: make test-gpu")
    torch.manual_seed(0)
    return None


@pytest.fixture(params=["triton", "flash"])
def attention(request, gpu, monkeypatch):
    """Runs a test with flash-attn hidden ("triton") and with flash-attn available ("flash")."""
    if request.param == "triton":
        monkeypatch.setitem(sys.modules, "flash_attn", None)
    elif gpu:
        from support import fake_flash_attn

        gpu.flash_calls = fake_flash_attn.install(gpu, monkeypatch)
    else:
        pytest.importorskip("flash_attn")
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return getattr(torch, request.param)
