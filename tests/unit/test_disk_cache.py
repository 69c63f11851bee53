"""The encoder's disk cache."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from triptych.encoder.disk_cache import DiskCache
from triptych.kernels.raw import from_torch, to_torch
from triptych.tokenizer.media.keys import MediaKeys

VALUES = torch.arange(1000.0).view(10, 100)


async def store(folder, *keys, max_bytes=10**6, values=VALUES):
    cache = DiskCache(str(folder), max_bytes)
    for key in keys:
        cache.put(key, from_torch(values))
        await cache.flush()
    return cache


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
async def test_embeddings_are_read_by_a_new_cache_of_the_same_dtype(tmp_path, dtype):
    await store(tmp_path / "new", "../key", values=VALUES.to(dtype))
    name = str(dtype).removeprefix("torch.")
    found = await DiskCache(str(tmp_path / "new"), 10**6, name).get("../key")
    assert torch.equal(to_torch(found), VALUES.to(dtype))
    assert await DiskCache(str(tmp_path / "new"), 10**6, "float16").get("../key") is None


async def test_a_folder_of_the_first_format_is_read(tmp_path):
    """The sample is never written again: later formats get samples of their own."""
    folder = shutil.copytree(Path(__file__).with_name("disk_cache_1"), tmp_path / "cache")
    key = MediaKeys("a" * 40, "auto", {"image_mean": [0.5] * 3}).key(b"picture", {"size": 512})
    found = await DiskCache(str(folder), 10**6).get(key)
    assert to_torch(found).tolist() == [[0.5, -1.0, 2.0], [3.0, 0.0, -0.25]]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: data[:-1],
        lambda data, _: b"",
        lambda data, _: data[:2000] + bytes(100) + data[2100:],
        lambda data, _: data.replace(b"[10,100]", b"[100,10]"),
        lambda _, other: other,
        lambda *_: safetensors.torch.save({"weight": VALUES}),
    ],
    ids=["truncated", "empty", "zeroed", "reshaped", "another's", "foreign"],
)
async def test_a_bad_file_is_a_miss_and_is_replaced(tmp_path, damage):
    cache = await store(tmp_path, "key")
    [file] = tmp_path.iterdir()
    await store(tmp_path / "other", "other")
    [other_file] = (tmp_path / "other").iterdir()
    file.write_bytes(damage(file.read_bytes(), other_file.read_bytes()))
    assert await cache.get("key") is None
    cache = await store(tmp_path, "key")
    assert await cache.get("key")


async def test_a_folder_that_cannot_be_written_is_only_a_miss(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = await store(tmp_path / "file/below", "a", "b")
    assert await cache.get("a") is None
    assert caplog.text.count("cannot write") == 1


async def test_the_budget_holds_and_only_the_caches_own_files_are_evicted(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(50_000))
    cache = await store(tmp_path, *map(str, range(30)), max_bytes=50_000)
    cache_bytes = sum(file.stat().st_size for file in tmp_path.iterdir()) - 50_000
    assert 35_000 < cache_bytes <= 50_000
    assert await cache.get("0") is None
    assert await cache.get("29")
