"""What a decoder has room for."""

from dataclasses import dataclass

from triptych.core.kv_cache_spec import cdiv


@dataclass(frozen=True)
class Capacity:
    blocks: int
    block_size: int
    step_tokens: int
    step_requests: int
    context_length: int
    embedding_tokens: int
    cross_blocks: int = 0
    """What each request needs for cross-attention."""
    prefix_caching: bool = True
    window: int = 0

    @property
    def most_blocks(self) -> int:
        """The most that one request holds, apart from cross-attention."""
        whole = cdiv(self.context_length, self.block_size)
        sliding = cdiv(self.window + self.step_tokens, self.block_size) + 1
        return min(whole, sliding) if self.window else whole

    @property
    def longest_request(self) -> int:
        if self.blocks - self.cross_blocks >= self.most_blocks:
            return self.context_length
        # A request's last token is never computed, so it needs no slot.
        return min(self.context_length, (self.blocks - self.cross_blocks) * self.block_size + 1)
