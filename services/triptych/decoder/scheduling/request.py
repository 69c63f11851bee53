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
    _hashes: list[bytes] = field(default_factory=list)

    def spans_needed_after(self, position: int) -> set[int]:
        """The spans whose embeddings it takes to go on from `position`."""
        return {
            index
            for index, span in enumerate(self.prompt.spans)
            if span.use is SpanUse.CROSS_ATTEND or span.end > position
        }

    def block_hashes(self, tokens: int, block_size: int) -> list[bytes]:
        """For each full block among the first `tokens`, a hash of all that its contents depend on."""
        count = tokens // block_size
        for start in range(len(self._hashes) * block_size, count * block_size, block_size):
            end = start + block_size
            before = self._hashes[-1] if start else hashlib.sha256(self.prompt.cache_salt.encode()).digest()
            # Equal tokens over different media differ. Cross-attention reaches every block.
            media = [
                (span.key, span.start - start, span.length)
                for span in self.prompt.spans
                if span.use is SpanUse.CROSS_ATTEND or (span.start < end and start < span.end)
            ]
            contents = before + array("q", self.tokens[start:end]).tobytes() + repr(media).encode()
            self._hashes.append(hashlib.sha256(contents).digest())
        return self._hashes[:count]
