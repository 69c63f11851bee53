"""These tests run twice: on a pretend GPU with Triton's interpreter, and under `make test-gpu` on a real one.

They need no network, and of the libraries only torch, Triton and transformers.
"""

import sys

import pytest
import torch

from support.triton_mode import IS_REAL


@pytest.fixture
def pretend(monkeypatch):
    from support.pretend_gpu import pretending

    monkeypatch.setitem(sys.modules, "flash_attn", None)
    torch.manual_seed(0)
    with pretending() as gpu:
        yield gpu


@pytest.fixture(
    params=[pytest.param("pretend", marks=pytest.mark.triton), pytest.param("real", marks=pytest.mark.gpu)]
)
def gpu(request):
    """The pretend one, or None."""
    if request.param == "pretend":
        return request.getfixturevalue("pretend")
    if not IS_REAL:
        pytest.skip("needs a GPU: make test-gpu")
    torch.manual_seed(0)
    return None


@pytest.fixture(params=["triton", "flash"])
def attention(request, gpu, monkeypatch):
    """With flash-attn hidden, and with it there."""
    if request.param == "triton":
        monkeypatch.setitem(sys.modules, "flash_attn", None)
    elif gpu:
        from support import pretend_flash

        gpu.flash_calls = pretend_flash.install(gpu, monkeypatch)
    else:
        pytest.importorskip("flash_attn")
    return request.param


@pytest.fixture(params=["float32", "float16", *["bfloat16"] * IS_REAL])
def dtype(request):
    """The interpreter has no bfloat16."""
    return getattr(torch, request.param)
