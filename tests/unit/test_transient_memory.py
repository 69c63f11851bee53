"""The memory that large requests take for a while: its place in the plan, and whether its bounds hold."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support import deepseek, families, gemma3
from support.plans import required_bytes
from triptych.cli.check import check
from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.core.sizes import GIB, MIB
from triptych.models.planning import placement
from triptych.models.planning.memory_plan import host_plan
from triptych.models.planning.transient_memory import stage_transients
from triptych.models.registry import open_family


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return families.save_qwen(tmp_path_factory.mktemp("qwen"), "2_5")


def transient_bytes(stage, folder, **flags):
    settings = Settings(str(folder), **flags)
    return {each.purpose: each.num_bytes for each in stage_transients(stage, open_family(settings), settings)}


def test_check_shows_each_process_with_its_peak(qwen, capsys):
    check([Settings(str(qwen))])
    report = capsys.readouterr().out
    for stage in ("tokenizer", "encoder", "decoder"):
        assert re.search(f"{stage}: .*\n +at its peak: .* for embeddings", report)
    assert "gateway: " in report


def test_a_peak_that_does_not_fit_is_a_warning_with_flags(qwen, monkeypatch, caplog):
    settings = Settings(str(qwen), device="cpu")
    models = [(open_family(settings), settings)]
    monkeypatch.setattr("triptych.models.planning.machine.usable_memory", lambda: 64 * GIB)
    [stages] = placement.place(models)
    assert not caplog.records

    planned_bytes = required_bytes(*models[0], stages)
    monkeypatch.setattr("triptych.models.planning.machine.usable_memory", lambda: planned_bytes)
    placement.place(models)
    [warning] = caplog.messages
    assert re.search("to lower the peak, reduce .*--max-model-len.*--kv-cache-memory-bytes", warning)


def test_a_decoder_holds_its_budget_of_embeddings_and_one_request_more(qwen):
    def beyond_budget(**flags):
        usual = {"kv_cache_memory_bytes": 64 * MIB, "hf_overrides": {"max_position_embeddings": 100_000}}
        return transient_bytes(DECODER, qwen, **usual | flags)["embeddings"] - 128 * MIB

    bytes_per_token = 64 * 4
    assert beyond_budget() == 100_000 * bytes_per_token
    assert beyond_budget(max_model_len=1000) == 1000 * bytes_per_token
    # A token's keys and values take 512 bytes.
    assert beyond_budget(kv_cache_memory_bytes=MIB) == 2048 * bytes_per_token
    assert (
        beyond_budget(limit_mm_per_prompt={"image": 2, "video": 0, "file": 0}) == 2 * 16_384 * bytes_per_token
    )


def test_a_tokenizer_holds_its_budget_of_pixels_and_one_image_more(qwen):
    by_default = transient_bytes(TOKENIZER, qwen)["decoded images"]
    assert 3 * GIB < by_default < 3.2 * GIB
    assert transient_bytes(TOKENIZER, qwen, max_image_pixels=64_000_000)["decoded images"] < by_default


def test_only_the_decoder_keeps_a_streams_embeddings(tiny_voxtral):
    keeping = [
        stage
        for stage in (TOKENIZER, ENCODER, DECODER)
        if "embeddings" in transient_bytes(stage, tiny_voxtral)
    ]
    assert keeping == [DECODER]


def test_a_request_that_raises_max_pixels_is_within_the_peak(qwen):
    def peak(**flags):
        settings = Settings(str(qwen), **flags)
        planned = host_plan(ENCODER, open_family(settings), settings)
        return sum(planned.values()), sum(transient_bytes(ENCODER, qwen, **flags).values())

    lowered = peak(mm_processor_kwargs={"max_pixels": 1_000_000})
    assert lowered[0] < peak()[0]
    assert sum(lowered) == sum(peak())


@pytest.mark.parametrize(
    ("save", "costliest"),
    [
        (lambda folder: families.save_qwen(folder, "2"), {}),
        (families.save_aria, {"split_image": True, "max_image_size": 490}),
        (gemma3.save, {"do_pan_and_scan": True}),
        (deepseek.save, {}),
        (None, {"size": {"longest_edge": 4096}}),
    ],
    ids=["qwen", "aria", "gemma3", "deepseek", "idefics3"],
)
def test_no_image_has_more_embeddings_than_its_tower_declares(tmp_path, tiny_idefics3, save, costliest):
    family = open_family(Settings(str(save(tmp_path) if save else tiny_idefics3)))
    processor = family.load_processor("image")
    options = processor.resolve_options(costliest, low_detail=False, num_attachments=1)
    counts = []
    for width, height in [(9000, 9000), (4032, 3024), (16_000, 2000), (1000, 9000)]:
        image = SimpleNamespace(width=width, height=height, cache_key=lambda _: "")
        counts.append(sum(item.num_tokens for item in processor.layout(image, options).items))
    declared = family.towers[0].max_output_tokens
    assert declared / 2 <= max(counts) <= declared


ENCODING = """
import re, sys, torch
from pathlib import Path
from triptych.core.settings import Settings
from triptych.kernels.cpu.backend import CpuKernels
from triptych.models.registry import open_family
from triptych.models.towers.interface import run_to_completion

def kib(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

family = open_family(Settings(sys.argv[1]))
tower = family.load_tower(family.towers[0], CpuKernels(1), 2048)
run_to_completion(tower.encode([{"pixel_values": torch.ones(1, 3, 28, 28)}]))
images = [torch.ones(1, 3, 2240 // 2**halvings, 1120) for halvings in range(4)]
Path("/proc/self/clear_refs").write_text("5")
before = kib("VmRSS")
# Each pass is suspended, with its first layer's keys and values written, for one of half its size.
passes = [tower.encode([{"pixel_values": image}]) for image in images]
for tower_pass, image in zip(passes, images):
    for _ in range(2 * -(-image[0, 0].numel() // 196 // 384)):
        next(tower_pass)
for tower_pass in reversed(passes):
    run_to_completion(tower_pass)
print((kib("VmHWM") - before) * 1024)
"""


@pytest.mark.slow
def test_a_large_image_and_those_that_overtake_it_stay_within_the_planned_activations(tmp_path):
    vision = {"depth": 1, "hidden_size": 640, "num_heads": 8, "fullatt_block_indexes": []}
    folder = families.save_qwen(tmp_path, "2_5", **vision, window_size=112)
    settings = Settings(str(folder), mm_processor_kwargs={"max_pixels": 2240 * 1120})
    planned_bytes = host_plan(ENCODER, open_family(settings), settings)["activations"]
    result = subprocess.run([sys.executable, "-c", ENCODING, folder], capture_output=True, check=True)
    assert planned_bytes / 2 < int(result.stdout) <= planned_bytes
