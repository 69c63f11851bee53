"""The plan and the default cache of a model with recurrent layers, against the engine that is loaded."""

import re

import pytest
from click.testing import CliRunner

from triptych.cli.main import main
from triptych.core.settings import Settings
from triptych.core.sizes import GIB
from triptych.decoder import loading
from triptych.models.layers.kv_cache import block_bytes
from triptych.models.planning.kv_cache_memory import kv_cache_bytes, max_block_size
from triptych.models.registry import open_family


@pytest.fixture
def load(folders, cpu_kernels, monkeypatch):
    monkeypatch.setattr(loading, "load_kernels", lambda *_: cpu_kernels)

    def load_config(**changes):
        settings = Settings(str(folders["qwen3_5"]), device="cpu", **changes)
        family = open_family(settings)
        return family, settings, loading.load_engine(family, settings).scheduler.config

    return load_config


@pytest.fixture
def check(folders, monkeypatch):
    monkeypatch.setattr("triptych.cli.main.start_logging", lambda *_: None)
    return lambda *flags: CliRunner().invoke(main, ["check", str(folders["qwen3_5"]), *flags]).output


def test_the_default_cache_has_room_for_states_and_is_as_planned(load, cpu_kernels):
    family, settings, config = load()
    layout = family.kv_cache_layout()
    planned_bytes = kv_cache_bytes(family, settings)
    assert planned_bytes == GIB + 16 * layout.state_bytes
    assert config.num_blocks == planned_bytes // block_bytes(cpu_kernels, layout)


def test_the_plan_promises_no_more_requests_than_run(load, check):
    [promised] = re.findall(
        r"recurrent state, so at most (\d+) run", check("--kv-cache-memory-bytes", "4MiB")
    )
    _, settings, config = load(kv_cache_memory_bytes=4 * 2**20)
    assert (
        0.6 <= int(promised) / (config.num_blocks // config.num_blocks_needed(max_block_size(settings))) <= 1
    )


def test_a_cache_too_small_for_a_state_is_refused_from_the_headers(check):
    assert "but the recurrent state of one request takes" in check("--kv-cache-memory-bytes", "16KiB")
