"""Embeddings in a folder, which outlast the process. Whatever is wrong with a file, it is only a miss.

A file is named by the SHA-256 of its key. It holds the tensors `embeddings` and `checksum`, the SHA-256 of
the format's name, the key, the type, the shape and the values.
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
from triptych.kernels.raw import from_torch, to_torch

logger = logging.getLogger(__name__)

FORMAT = "triptych-embeddings-1"
_OURS = re.compile(r"[0-9a-f]{64}\.(safetensors|[0-9a-f]{8}\.partial)")
_MAX_PENDING_WRITES, _SWEEPS_PER_BUDGET = 16, 10


class DiskCache:
    """Encoders may share a folder. Each sweeps it whenever it has written a tenth of the budget."""

    def __init__(self, folder: str, max_bytes: int, dtype: str = "float32") -> None:
        self._folder, self._max_bytes, self._dtype = Path(folder).expanduser(), max_bytes, dtype
        self._writer = ThreadPoolExecutor(1, "disk")
        self._writes: set[asyncio.Future[None]] = set()
        self._room, self._has_warned = 0, False

    async def get(self, key: str) -> RawTensor | None:
        return await asyncio.to_thread(self._read, key)

    def put(self, key: str, embeddings: RawTensor) -> None:
        """Never waits. A disk that cannot keep up is passed over."""
        if len(self._writes) < _MAX_PENDING_WRITES:
            write = asyncio.get_running_loop().run_in_executor(self._writer, self._write, key, embeddings)
            self._writes.add(write)
            write.add_done_callback(self._writes.remove)

    async def flush(self) -> None:
        await asyncio.gather(*self._writes)

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"

    def _read(self, key: str) -> RawTensor | None:
        path = self._path(key)
        with suppress(Exception):
            if path.is_file() and path.stat().st_size <= self._max_bytes:
                tensors = safetensors.torch.load(path.read_bytes())
                embeddings = from_torch(tensors["embeddings"])
                if embeddings.dtype == self._dtype and torch.equal(
                    tensors["checksum"], _checksum(key, embeddings)
                ):
                    with suppress(OSError):
                        os.utime(path)
                    return embeddings
        return None

    def _write(self, key: str, embeddings: RawTensor) -> None:
        tensors = {"embeddings": to_torch(embeddings), "checksum": _checksum(key, embeddings)}
        data, path = safetensors.torch.save(tensors, {"format": FORMAT}), self._path(key)
        if len(data) > self._max_bytes:
            return
        partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if len(data) > self._room:
                self._sweep(max(len(data), self._max_bytes // _SWEEPS_PER_BUDGET))
            self._room -= len(data)
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            if not self._has_warned:
                logger.warning("--encoder-cache-dir: cannot write in %s: %s", self._folder, error.strerror)
            self._has_warned = True

    def _sweep(self, room: int) -> None:
        """Keeps the files that were used last."""
        files, total = [], room
        for path in self._folder.iterdir():
            with suppress(OSError):
                files += [(path.stat(), path)] if _OURS.fullmatch(path.name) else []
        for status, path in sorted(files, key=lambda each: -each[0].st_mtime_ns):
            if (total := total + status.st_size) > self._max_bytes:
                with suppress(OSError):
                    path.unlink()
        self._room = room


def _checksum(key: str, embeddings: RawTensor) -> torch.Tensor:
    digest = hashlib.sha256(f"{FORMAT} {key} {embeddings.dtype} {list(embeddings.shape)} ".encode())
    digest.update(embeddings.data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
