"""Serves a pooling model's texts from the cache, and queues the others for its text tower."""

import asyncio
import hashlib
from collections.abc import Callable

from triptych.core.prompt import TokenizedText
from triptych.core.raw_tensor import RawTensor
from triptych.core.request_ids import request_id
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.input_budget import InputBudget
from triptych.internal.v1.encoder_pb2 import EncodeTextsRequest, EncodeTextsResponse
from triptych.models.towers.interface import TowerInputs
from triptych.models.towers.text import TextTower

_COST_BYTES_PER_TOKEN = 3 * 16 * 16 * 4
"""The fair queue counts an image's cost in bytes of pixels, so a token counts as a patch of them."""


class TextEncoder:
    """Packs the texts of a call into items, which the batcher joins with those of other calls."""

    def __init__(
        self, tower: TextTower, cache: EncoderCache, input_budget: InputBudget, batcher: Batcher
    ) -> None:
        self._tower = tower
        self._cache = cache
        self._input_budget = input_budget
        self._batcher = batcher
        self._num_texts_in_flight = 0

    async def encode(self, request: EncodeTextsRequest, on_start: Callable[[], None]) -> EncodeTextsResponse:
        """Returns the result of each text. Equal texts are computed once."""
        salt = hashlib.sha256(request.cache_salt.encode()).digest()
        keys = [
            "text:" + hashlib.sha256(salt + text.SerializeToString()).hexdigest() for text in request.texts
        ]
        values: dict[str, bytes] = {}
        misses: dict[str, TokenizedText] = {}
        for key, text in zip(keys, request.texts, strict=True):
            if cached := self._cache.get(key):
                values[key] = bytes(cached.data)
            else:
                misses[key] = TokenizedText(text.token_ids, text.second_segment_length)

        for key, row in zip(misses, await self._compute(list(misses.values()), on_start), strict=True):
            values[key] = row
            self._cache.put_text(key, RawTensor((1, len(row) // 4), "float32", memoryview(row)))
        return EncodeTextsResponse(
            values=[values[key] for key in keys], cache_hits=[key not in misses for key in keys]
        )

    def counters(self) -> dict[str, int]:
        return {"texts_in_flight": self._num_texts_in_flight}

    async def _compute(self, texts: list[TokenizedText], on_start: Callable[[], None]) -> list[bytes]:
        """Returns each text's row of the tower's output."""
        tasks = [
            asyncio.create_task(self._run_item(item, on_start)) for item in self._tower.make_items(texts)
        ]
        self._num_texts_in_flight += len(texts)
        try:
            outputs = await asyncio.gather(*tasks)
        finally:
            self._num_texts_in_flight -= len(texts)
            for task in tasks:
                task.cancel()
        rows = []
        for output in outputs:
            row_bytes = len(output.data) // output.shape[0]
            rows += [
                bytes(output.data[start : start + row_bytes])
                for start in range(0, len(output.data), row_bytes)
            ]
        return rows

    async def _run_item(self, item: TowerInputs, on_start: Callable[[], None]) -> RawTensor:
        cost = self._tower.seq_len(item) * _COST_BYTES_PER_TOKEN
        reservation = await self._input_budget.reserve(request_id.get(), cost)
        was_encoded = False
        try:
            output = await self._batcher.encode_tensors(
                self._tower, item, reservation.finish_time, on_start=on_start
            )
            was_encoded = True
            return output
        finally:
            self._input_budget.release(reservation, was_encoded=was_encoded)
