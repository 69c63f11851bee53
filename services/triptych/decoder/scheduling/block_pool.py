"""The KV cache's blocks: who holds them, and which can be found again by their contents."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        # A stack, so that the same few blocks, and their pages, are used again and again.
        self._blank = list(reversed(range(size)))
        # Free, but still findable; the first is the next to be overwritten.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached beginning. Changes nothing."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_of:
                break
            blocks.append(self._block_of[block_hash])
        return blocks

    def allocate(self, count: int, matched: Iterable[int] = ()) -> list[int] | None:
        """Takes hold of `matched` and of `count` blocks to write, and returns the latter. All or nothing."""
        matched = list(matched)
        if count + sum(block in self._idle for block in matched) > self.free:
            return None
        for block in matched:
            self._idle.pop(block, None)
        fresh = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in matched + fresh:
            self._holders[block] += 1
        return fresh

    def publish(self, block: int, block_hash: bytes) -> None:
        """Makes a full, computed block findable, unless an equal one already is."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def release(self, blocks: list[int]) -> None:
        # Backwards, so that a prompt's end is overwritten before the beginning that others may share.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
