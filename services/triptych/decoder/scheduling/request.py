"""A request's progress, as the scheduler sees it."""

import hashlib
from array import array
from dataclasses import dataclass, field

from triptych.core.prompt import Prompt, SpanUse


@dataclass(eq=False)
class Request:
    id: int
    """Counts up, so the lower id is the older request."""
    prompt: Prompt
    max_length: int
    """Prompt and output together."""
    stop_token_ids: frozenset[int]
    tokens: list[int]
    computed: int = 0
    """The tokens whose keys and values are in `blocks`."""
    cached_tokens: int | None = None
    """What the prefix cache saved when the request first ran."""
    blocks: list[int] = field(default_factory=list)
    cross_blocks: list[int] = field(default_factory=list)
    passed: int = 0
    """The positions before `blocks`, which the window has left behind."""
    heard: int | None = None
    """For a live request, the positions whose audio has come."""
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def ready(self) -> int:
        """The tokens that could be computed."""
        return len(self.tokens) if self.heard is None else min(len(self.tokens), self.heard)

    def spans_needed_after(self, position: int) -> set[int]:
        """The spans whose embeddings it takes to go on from `position`."""
        return {
            index
            for index, span in enumerate(self.prompt.spans)
            if span.use is SpanUse.CROSS_ATTEND or span.end > position
        }

    def block_hashes(self, tokens: int, block_size: int) -> list[bytes]:
        """For each full block among the first `tokens`, a hash of all that its contents depend on."""
        # Live audio has no key, and an alignment needs every position computed.
        count = 0 if self.prompt.is_streaming or self.prompt.alignment else tokens // block_size
        for start in range(len(self._hashes) * block_size, count * block_size, block_size):
            end = start + block_size
            before = self._hashes[-1] if start else hashlib.sha256(self.prompt.cache_salt.encode()).digest()
            # Equal tokens over different media differ. Cross-attention reaches every block.
            media = [
                (span.key, span.start - start, span.length, span.grid_width)
                for span in self.prompt.spans
                if span.use is SpanUse.CROSS_ATTEND or (span.start < end and start < span.end)
            ]
            contents = before + array("q", self.tokens[start:end]).tobytes() + repr(media).encode()
            self._hashes.append(hashlib.sha256(contents).digest())
        return self._hashes[:count]
