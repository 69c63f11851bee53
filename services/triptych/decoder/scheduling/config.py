"""The limits within which the scheduler works."""

import bisect
from dataclasses import dataclass
from functools import cached_property

from triptych.core.kv_cache_spec import KVCacheGroup, RecurrentStateGroup
from triptych.core.settings.speculative_config import NgramConfig

_MAX_EXTRA_LOGITS = 16


@dataclass(frozen=True)
class SchedulerConfig:
    """The size of a decoder's KV cache, and the limits on one step and one request."""

    num_blocks: int
    block_size: int
    """The number of tokens in a block."""
    kv_cache_groups: tuple[KVCacheGroup, ...]
    max_num_batched_tokens: int
    """The token budget of one step."""
    max_num_seqs: int
    """The most requests that run at once."""
    max_model_len: int
    max_embedding_tokens: int
    """The most media tokens whose embeddings the decoder holds, besides those of one request of any size."""
    max_bidirectional_tokens: int = 0
    """The longest bidirectional span that a prompt may have."""
    enable_prefix_caching: bool = True
    prompt_tail_tokens: int = 16
    """A prompt's recurrent state is saved at least this far before its end.

    Chat templates leave the start of a reasoning block out of earlier turns, so the next turn diverges there.
    """
    answer_save_interval: int = 64
    """The number of an answer's tokens after which its recurrent state is saved again."""
    speculation: NgramConfig | None = None
    """How drafts are proposed, if they are."""
    step_overhead_tokens: int = 4
    """The time that any step takes, mostly to read the weights, in units of the time that a token adds.

    On a CPU, a step of 6 tokens takes about twice as long as a step of one.
    """

    @cached_property
    def state_group_index(self) -> int | None:
        """The index of the group of recurrent layers, if the model has any."""
        groups = enumerate(self.kv_cache_groups)
        return next((index for index, group in groups if isinstance(group, RecurrentStateGroup)), None)

    @cached_property
    def max_step_tokens(self) -> int:
        """The most tokens in a step. A bidirectional span is never split, so one may overrun the budget."""
        return self.max_num_batched_tokens + self.max_bidirectional_tokens

    @cached_property
    def max_num_logits(self) -> int:
        """The most positions that a step samples. A few are for drafts, in case every place is taken."""
        draft_len = self.speculation.num_speculative_tokens if self.speculation else 0
        spare_tokens = max(self.max_num_batched_tokens - self.max_num_seqs, 0)
        return self.max_num_seqs + min(self.max_num_seqs * draft_len, spare_tokens, _MAX_EXTRA_LOGITS)

    @cached_property
    def max_request_len(self) -> int:
        """The most tokens, prompt and output, that one request can reach with the whole cache to itself."""
        # A binary search for the longest length whose blocks fit the pool.
        # A request's last token is never computed, so it needs no slot.
        computed_lengths = range(self.max_model_len)
        return bisect.bisect_right(computed_lengths, self.num_blocks, key=self.num_blocks_needed)

    def num_blocks_needed(self, num_tokens: int) -> int:
        """The most blocks that a request of `num_tokens` holds at once, over all cache groups."""
        return sum(
            group.num_blocks_needed(num_tokens, self.block_size, self.max_step_tokens)
            for group in self.kv_cache_groups
        )
