"""Gives each running request a block table for each cache group, and finds prefix cache hits."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from triptych.core.prompt import SpanUse
from triptych.decoder.scheduling.block_pool import BlockPool
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.request import EngineRequest
from triptych.decoder.scheduling.saved_states import BlockCopy, SavedStates


@dataclass(frozen=True, slots=True)
class BlockTable:
    """One request's blocks in one cache group, in the order of their positions."""

    block_ids: list[int]
    num_evicted_tokens: int = 0
    """The number of leading tokens whose blocks a sliding window has freed. `block_ids` starts after them."""


@dataclass(frozen=True, slots=True)
class PrefixHit:
    """A cached prefix of a request: its length, and the blocks that each cache group needs to resume."""

    num_tokens: int
    block_tables: tuple[BlockTable, ...]
    """A recurrent group's table is empty, since a saved state is copied and not shared."""
    num_attention_tokens: int
    """The length that the hit would have if a recurrent state were saved everywhere."""


class KVCacheManager:
    """Owns the block pool and the block tables. A block is cached under its hash and its group's index."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.block_pool = BlockPool(config.num_blocks)
        self.block_tables: dict[int, tuple[BlockTable, ...]] = {}
        """By request id. A table is replaced when it changes, so a scheduled step keeps the one it saw."""
        self._config = config
        self._groups = config.kv_cache_groups
        self._block_size = config.block_size
        self._token_groups = [index for index, group in enumerate(self._groups) if group.holds_decoder_tokens]
        self._saved_states = None
        if config.state_group_index is not None:
            self._saved_states = SavedStates(config, config.state_group_index, self.block_pool)

    def find_prefix_hit(self, request: EngineRequest) -> PrefixHit:
        """Returns the longest cached prefix from which every group can resume. Changes no block."""
        # The last token is always computed, since the next is sampled from its logits.
        max_tokens = request.num_tokens - 1
        if request.prompt_output and not request.has_sampled:
            max_tokens = min(max_tokens, request.prompt_output.positions.start)
        hashes = self._block_hashes(request, max_tokens)
        cached_blocks = [
            [self.block_pool.get_cached_block((block_hash, group_index)) for block_hash in hashes]
            for group_index in range(len(self._groups))
        ]
        num_attention_blocks = self._longest_common_hit(request, cached_blocks, self._token_groups)
        num_blocks = num_attention_blocks
        if self._saved_states:
            num_blocks = self._longest_common_hit(request, cached_blocks, range(len(self._groups)))

        num_tokens = num_blocks * self._block_size
        tables = []
        for group, blocks in zip(self._groups, cached_blocks, strict=True):
            first_needed = group.num_evictable_blocks(num_tokens, self._block_size)
            needed = blocks[first_needed:num_blocks] if group.holds_decoder_tokens else []
            block_ids = [block for block in needed if block is not None]
            tables.append(BlockTable(block_ids, first_needed * self._block_size))
        return PrefixHit(num_tokens, tuple(tables), num_attention_blocks * self._block_size)

    def allocate(self, request: EngineRequest, hit: PrefixHit) -> bool:
        """Gives a request that starts to run the blocks of its hit, and new ones for its other tokens.

        Returns False, and gives it nothing, if there are not enough free blocks.
        """
        cached_blocks = [block for table in hit.block_tables for block in table.block_ids]
        states = self._saved_states
        if not states:
            return self._extend_tables(request, hit.block_tables, request.num_tokens, cached_blocks)

        saved_blocks = states.find(request, hit.num_tokens)
        # So that the new blocks come from anywhere else first.
        states.touch(request, hit.num_tokens)
        if not self._extend_tables(request, hit.block_tables, request.num_tokens, cached_blocks):
            return False
        if saved_blocks:
            tables = list(self.block_tables[request.request_id])
            new_blocks = tables[states.group_index].block_ids
            tables[states.group_index] = BlockTable(
                states.restore(request, hit.num_tokens, saved_blocks, new_blocks)
            )
            self.block_tables[request.request_id] = tuple(tables)
        states.plan_saves(request, hit.num_tokens, hit.num_attention_tokens)
        return True

    def append_slots(self, request: EngineRequest, num_tokens: int) -> bool:
        """Grows a running request's tables to hold `num_tokens`.

        Returns False, and changes nothing, if there are not enough free blocks.
        """
        tables = self.block_tables[request.request_id]
        for index in self._token_groups:
            table = tables[index]
            if table.num_evicted_tokens + len(table.block_ids) * self._block_size < num_tokens:
                return self._extend_tables(request, tables, num_tokens, [])
        return True

    def cache_full_blocks(self, request: EngineRequest, start: int) -> None:
        """Adds to the prefix cache the blocks that the tokens computed since position `start` have filled.

        The recurrent state after them is saved too, where that is due.
        """
        first_block = start // self._block_size
        if first_block == request.num_computed_tokens // self._block_size:
            return
        hashes = self._block_hashes(request, request.num_computed_tokens)
        tables = self.block_tables[request.request_id]
        for group_index in self._token_groups:
            table = tables[group_index]
            num_evicted_blocks = table.num_evicted_tokens // self._block_size
            for index in range(first_block, len(hashes)):
                block = table.block_ids[index - num_evicted_blocks]
                self.block_pool.cache_block(block, (hashes[index], group_index))
        if self._saved_states:
            self._saved_states.save_if_due(request, tables[self._saved_states.group_index].block_ids)

    def take_block_copies(self) -> Sequence[BlockCopy]:
        """Returns the copies that must be made, in order, before any block is next read or written."""
        if not self._saved_states:
            return ()
        copies = self._saved_states.pending_copies
        self._saved_states.pending_copies = []
        return copies

    def evict_computed_blocks(self, request: EngineRequest) -> None:
        """Removes from the prefix cache the blocks and states that a request computed, but not its hit."""
        first_block = (request.num_cached_tokens or 0) // self._block_size
        for block_hash in self._block_hashes(request, request.num_computed_tokens)[first_block:]:
            for group_index in range(len(self._groups)):
                self.block_pool.evict((block_hash, group_index))

    def free_blocks_outside_window(self, request: EngineRequest) -> None:
        """Frees the blocks that no later token of the request attends to. They stay in the prefix cache."""
        for index, group in enumerate(self._groups):
            num_evictable = group.num_evictable_blocks(request.num_computed_tokens, self._block_size)
            table = self.block_tables[request.request_id][index]
            num_to_free = num_evictable - table.num_evicted_tokens // self._block_size
            if not num_to_free:
                continue
            tables = list(self.block_tables[request.request_id])
            block_ids = table.block_ids
            self.block_pool.free(block_ids[:num_to_free])
            tables[index] = BlockTable(block_ids[num_to_free:], num_evictable * self._block_size)
            self.block_tables[request.request_id] = tuple(tables)

    def free(self, request: EngineRequest) -> None:
        """Frees all of a request's blocks."""
        tables = self.block_tables.pop(request.request_id)
        if self._saved_states:
            self._saved_states.on_stopped(request)
        # Sorted by position, so that all groups lose the end of the sequence first and keep a usable prefix.
        blocks_by_position = sorted(
            (table.num_evicted_tokens + index * self._block_size, block)
            for table in tables
            for index, block in enumerate(table.block_ids)
        )
        self.block_pool.free([block for _, block in blocks_by_position])

    def _extend_tables(
        self,
        request: EngineRequest,
        tables: tuple[BlockTable, ...],
        num_tokens: int,
        cached_blocks: list[int],
    ) -> bool:
        """Makes `tables`, with enough new blocks for `num_tokens`, the request's block tables."""
        num_missing = []
        for group, table in zip(self._groups, tables, strict=True):
            num_needed = group.num_blocks_needed(
                num_tokens - table.num_evicted_tokens, self._block_size, self._config.max_step_tokens
            )
            num_missing.append(max(num_needed - len(table.block_ids), 0))
        new_blocks = self.block_pool.allocate(sum(num_missing), cached_blocks)
        if new_blocks is None:
            return False
        extended = []
        for table, count in zip(tables, num_missing, strict=True):
            extended.append(BlockTable(table.block_ids + new_blocks[:count], table.num_evicted_tokens))
            del new_blocks[:count]
        self.block_tables[request.request_id] = tuple(extended)
        return True

    def _longest_common_hit(
        self, request: EngineRequest, cached_blocks: list[list[int | None]], group_indices: Sequence[int]
    ) -> int:
        """The longest prefix, in blocks, that these groups accept and that splits no bidirectional span."""
        is_cached = [[block is not None for block in blocks] for blocks in cached_blocks]
        num_blocks = len(is_cached[0])
        # A sliding window that accepts one length may refuse a shorter one, so repeat until nothing changes.
        while True:
            proposed = num_blocks
            for index in group_indices:
                num_blocks = self._groups[index].longest_cache_hit(
                    is_cached[index][:num_blocks], self._block_size
                )
            if span := request.bidirectional_span_at(num_blocks * self._block_size):
                num_blocks = span.start // self._block_size
            if num_blocks == proposed:
                return num_blocks

    def _block_hashes(self, request: EngineRequest, num_tokens: int) -> list[bytes]:
        """Hashes each full block among the first `num_tokens`, over all that its contents depend on."""
        prompt = request.prompt
        # Streamed audio has no cache key.
        if prompt.is_streaming or not self._config.enable_prefix_caching:
            return []
        hashes = request.block_hashes
        num_blocks = num_tokens // self._block_size
        for index in range(len(hashes), num_blocks):
            start = index * self._block_size
            end = start + self._block_size
            parent_hash = hashes[-1] if hashes else hashlib.sha256(prompt.cache_salt.encode()).digest()
            token_bytes = array("q", request.token_ids[start:end]).tobytes()
            # All images have the same placeholder tokens, so their keys must count too.
            # A cross-attention span affects every block.
            media = [
                (
                    span.key,
                    span.start - start,
                    span.length,
                    span.grid_width,
                    span.grid_time,
                    span.is_bidirectional,
                )
                for span in prompt.spans
                if span.use is SpanUse.CROSS_ATTEND or (span.start < end and start < span.end)
            ]
            hashes.append(hashlib.sha256(parent_hash + token_bytes + repr(media).encode()).digest())
        return hashes[:num_blocks]
