"""A cache of embeddings in a folder, which outlasts the process. A missing or damaged file is only a miss.

Each item is one safetensors file, named by the SHA-256 of its key. It holds the tensors `embeddings` and
`checksum`, which is the SHA-256 of the format's name, the key, the dtype, the shape and the values.
"""

import asyncio
import hashlib
import logging
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from triptych.core.raw_tensor import RawTensor
from triptych.kernels.raw import from_torch, is_finite, to_torch

logger = logging.getLogger(__name__)

FORMAT = "triptych-embeddings-1"
_CACHE_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(safetensors|[0-9a-f]{8}\.partial)")
"""The names of the files that the cache writes. It never deletes any other file."""
_MAX_PENDING_WRITES = 16
_EVICTIONS_PER_BUDGET = 10
"""Each eviction frees `max_bytes` divided by this, since it must list the whole folder."""


class DiskCache:
    """An LRU cache of embeddings in a folder that several encoders may share.

    A file's modification time records its last use. Each encoder evicts files by itself, whenever it has
    written a tenth of `max_bytes`.
    """

    def __init__(self, folder: str, max_bytes: int, dtype: str = "float32") -> None:
        """`dtype` is that of the encoder's embeddings. A file with another dtype is a miss."""
        self._folder = Path(folder).expanduser()
        self._max_bytes = max_bytes
        self._dtype = dtype
        self._writer_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="disk")
        self._pending_writes: set[asyncio.Future[None]] = set()
        # The bytes that this encoder may write before it must evict again.
        self._num_free_bytes = 0
        self._has_warned = False

    async def get(self, key: str) -> RawTensor | None:
        """Returns an item's embeddings, or None on a miss."""
        return await asyncio.to_thread(self._read, key)

    def put(self, key: str, embeddings: RawTensor) -> None:
        """Writes an item's embeddings in the background, or skips them if the disk is not keeping up."""
        if len(self._pending_writes) >= _MAX_PENDING_WRITES:
            return
        write = asyncio.get_running_loop().run_in_executor(self._writer_thread, self._write, key, embeddings)
        self._pending_writes.add(write)
        write.add_done_callback(self._pending_writes.remove)

    async def flush(self) -> None:
        """Waits for the pending writes."""
        await asyncio.gather(*self._pending_writes)

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"

    def _read(self, key: str) -> RawTensor | None:
        """Reads and verifies an item's file, and marks it as recently used."""
        path = self._path(key)
        try:
            if not path.is_file() or path.stat().st_size > self._max_bytes:
                return None
            tensors = safetensors.torch.load(path.read_bytes())
            embeddings = from_torch(tensors["embeddings"])
            is_intact = torch.equal(tensors["checksum"], _checksum(key, embeddings))
        except Exception:
            return None
        # An older release stored embeddings even if they were not finite.
        if not is_intact or embeddings.dtype != self._dtype or not is_finite(tensors["embeddings"]):
            return None
        with suppress(OSError):
            os.utime(path)
        return embeddings

    def _write(self, key: str, embeddings: RawTensor) -> None:
        """Writes an item's file under a temporary name and renames it, so no reader sees a part of it."""
        tensors = {"embeddings": to_torch(embeddings), "checksum": _checksum(key, embeddings)}
        data = safetensors.torch.save(tensors, {"format": FORMAT})
        if len(data) > self._max_bytes:
            return
        path = self._path(key)
        partial_path = path.with_suffix(f".{secrets.token_hex(4)}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if len(data) > self._num_free_bytes:
                self._evict(max(len(data), self._max_bytes // _EVICTIONS_PER_BUDGET))
            self._num_free_bytes -= len(data)
            partial_path.write_bytes(data)
            partial_path.replace(path)
        except OSError as error:
            with suppress(OSError):
                partial_path.unlink()
            if not self._has_warned:
                logger.warning("--encoder-cache-dir: cannot write in %s: %s", self._folder, error.strerror)
            self._has_warned = True

    def _evict(self, num_bytes_needed: int) -> None:
        """Deletes the least recently used files until `num_bytes_needed` of the budget are free."""
        stats = {}
        for path in self._folder.iterdir():
            if _CACHE_FILE_NAME.fullmatch(path.name):
                # Another encoder may have just deleted the file.
                with suppress(OSError):
                    stats[path] = path.stat()
        newest_first = sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True)
        total_bytes = num_bytes_needed
        for path in newest_first:
            total_bytes += stats[path].st_size
            if total_bytes > self._max_bytes:
                with suppress(OSError):
                    path.unlink()
        self._num_free_bytes = num_bytes_needed


def _checksum(key: str, embeddings: RawTensor) -> torch.Tensor:
    """Returns the 32 bytes of a file's `checksum` tensor."""
    digest = hashlib.sha256(f"{FORMAT} {key} {embeddings.dtype} {list(embeddings.shape)} ".encode())
    digest.update(embeddings.data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
