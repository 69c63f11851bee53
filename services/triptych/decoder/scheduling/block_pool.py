"""The KV cache's blocks, with reference counts and a prefix cache that evicts the least recently used."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

CacheKey = Hashable


class BlockPool:
    """Hands out block ids. A block that is freed stays in the prefix cache until its space is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # Free blocks that hold nothing. A stack, so that the same few, and their memory pages, are reused.
        self._empty_blocks = list(reversed(range(num_blocks)))
        # Free blocks that are still cached, in the order of their eviction.
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        self._block_by_key: dict[CacheKey, int] = {}
        self._key_by_block: dict[int, CacheKey] = {}
        self.cached_states: OrderedDict[CacheKey, list[int]] = OrderedDict()
        """The blocks of saved recurrent states, least recently used first.

        A state's first block is cached like any other, and the rest are evicted with it.
        """
        self._num_trailing_state_blocks = 0

    @property
    def num_free_blocks(self) -> int:
        """The number of blocks that no request holds, cached or not."""
        return len(self._empty_blocks) + len(self._evictable_blocks) + self._num_trailing_state_blocks

    def get_cached_block(self, key: CacheKey) -> int | None:
        """Returns the block that is cached under `key`, without taking a reference to it."""
        return self._block_by_key.get(key)

    def allocate(self, num_new_blocks: int, cached_blocks: Sequence[int] = ()) -> list[int] | None:
        """Takes a reference to each of `cached_blocks`, and returns `num_new_blocks` blocks to write to.

        If there are not enough free blocks, returns None and changes nothing.
        """
        num_revived = sum(block in self._evictable_blocks for block in cached_blocks)
        if num_new_blocks + num_revived > self.num_free_blocks:
            return None
        for block in cached_blocks:
            self._evictable_blocks.pop(block, None)
        new_blocks = [self._pop_free_block() for _ in range(num_new_blocks)]
        for block in (*cached_blocks, *new_blocks):
            self._ref_counts[block] += 1
        return new_blocks

    def cache_block(self, block: int, key: CacheKey) -> None:
        """Adds a full, computed block to the prefix cache, unless another under the same key is in use."""
        # A free duplicate would be evicted sooner, and break the chain of the blocks after this one.
        if self._block_by_key.get(key) in self._evictable_blocks:
            self.evict(key)
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def cache_state(self, key: CacheKey, num_blocks: int) -> list[int]:
        """Returns free blocks to save a state in. They stay free, and are cached under the new `key`."""
        blocks = [self._pop_free_block() for _ in range(num_blocks)]
        self.cache_block(blocks[0], key)
        self._evictable_blocks[blocks[0]] = None
        self.cached_states[key] = blocks
        self._num_trailing_state_blocks += num_blocks - 1
        return blocks

    def touch_state(self, key: CacheKey) -> None:
        """Makes the state under `key`, if there is one, the most recently used."""
        if blocks := self.cached_states.get(key):
            self.cached_states.move_to_end(key)
            self._evictable_blocks.move_to_end(blocks[0])

    def evict(self, key: CacheKey) -> None:
        """Removes the block under `key` from the prefix cache, if there is one. Its holders keep it."""
        block = self._block_by_key.pop(key, None)
        if block is None:
            return
        del self._key_by_block[block]
        self._drop_state(key)
        if block in self._evictable_blocks:
            del self._evictable_blocks[block]
            self._empty_blocks.append(block)

    def free(self, blocks: Sequence[int]) -> None:
        """Drops one reference to each block."""
        # In reverse, so that the end of a prompt is evicted before its start, which others may share.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._key_by_block:
                self._evictable_blocks[block] = None
            else:
                self._empty_blocks.append(block)

    def _pop_free_block(self) -> int:
        """Returns an empty block or, if there is none, evicts the cached block that was freed first."""
        if self._empty_blocks:
            return self._empty_blocks.pop()
        block, _ = self._evictable_blocks.popitem(last=False)
        key = self._key_by_block.pop(block)
        del self._block_by_key[key]
        self._drop_state(key)
        return block

    def _drop_state(self, key: CacheKey) -> None:
        """If `key` was a state's, empties its blocks after the first."""
        if blocks := self.cached_states.pop(key, None):
            self._empty_blocks += blocks[1:]
            self._num_trailing_state_blocks -= len(blocks) - 1
