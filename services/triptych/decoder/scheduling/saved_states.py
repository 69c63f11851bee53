"""The prefix cache of recurrent layers: copies of a request's state, saved where other prompts may diverge.

A running request's state is updated in place, so a prompt can resume only where a copy was saved. Attention
layers resume at the edge of a block, so states are saved there, under the block's hash.

No request holds a saved state: its blocks count as free, and the pool evicts them together when it needs one.
That is safe because the runner makes all copies in the order of their decision, before the next forward pass.
"""

from dataclasses import dataclass

from triptych.core.kv_cache_spec import RecurrentStateGroup, cdiv
from triptych.decoder.scheduling.block_pool import BlockPool, CacheKey
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.request import EngineRequest

_MAX_SPAN_SHARE_DIVISOR = 4
"""One request's media spans may take the room for saved states over this, so as not to displace them all."""


@dataclass(frozen=True, slots=True)
class BlockCopy:
    """Asks the runner to copy each source block to its destination. No block is in both lists."""

    sources: list[int]
    destinations: list[int]


class SavedStates:
    """Decides where states are saved and which one a new one replaces, and lists the copies to make."""

    def __init__(self, config: SchedulerConfig, group_index: int, block_pool: BlockPool) -> None:
        group = config.kv_cache_groups[group_index]
        assert isinstance(group, RecurrentStateGroup)
        self.group_index = group_index
        self.pending_copies: list[BlockCopy] = []
        self._blocks_per_state = group.num_blocks
        self._block_size = config.block_size
        self._prompt_tail_tokens = config.prompt_tail_tokens
        self._answer_interval = cdiv(config.answer_save_interval, config.block_size) * config.block_size
        self._block_pool = block_pool
        # The states that were last resumed from, oldest first. New states do not replace them.
        self._protected: dict[CacheKey, None] = {}

    @property
    def capacity(self) -> int:
        """The most states to keep. They leave half of the free blocks to the attention layers' cache."""
        return self._block_pool.num_free_blocks // 2 // self._blocks_per_state

    def plan_saves(self, request: EngineRequest, start: int, num_shared_tokens: int) -> None:
        """Chooses where a prefill from `start` stops to save its state.

        `num_shared_tokens` is the attention layers' hit. If it is beyond `start`, an earlier prompt diverged
        there, as prompts do after a shared system prompt, and later ones probably will.
        """
        request.save_positions = []
        if not (request.block_hashes and self.capacity):
            return
        max_spans = max(self.capacity // _MAX_SPAN_SHARE_DIVISOR, 1)
        wanted = [span.end for span in request.prompt.spans[-max_spans:]]
        wanted.append(len(request.prompt.token_ids) - self._prompt_tail_tokens)
        # A repeated prompt shares its tail too, which is not worth a second state.
        wanted.append(min(num_shared_tokens, request.num_tokens - self._prompt_tail_tokens))
        block_edges = {position - position % self._block_size for position in wanted}
        request.save_positions = sorted(edge for edge in block_edges if edge > start)

    def find(self, request: EngineRequest, position: int) -> list[int]:
        """Returns the blocks of the state that is saved for the request's first `position` tokens."""
        return self._block_pool.cached_states[self._key(request, position)] if position else []

    def restore(
        self, request: EngineRequest, position: int, saved_blocks: list[int], new_blocks: list[int]
    ) -> list[int]:
        """Copies a saved state into a starting request's new blocks, and returns those in the table's order.

        A full pool has evicted the saved state to supply them. Blocks that the two share keep their place.
        """
        shared = set(saved_blocks) & set(new_blocks)
        copy = BlockCopy(
            sources=[block for block in saved_blocks if block not in shared],
            destinations=[block for block in new_blocks if block not in shared],
        )
        if copy.sources:
            self.pending_copies.append(copy)
        key = self._key(request, position)
        self._protected.pop(key, None)
        self._protected[key] = None
        self._limit_protected()
        destinations = iter(copy.destinations)
        return [block if block in shared else next(destinations) for block in saved_blocks]

    def save_if_due(self, request: EngineRequest, state_blocks: list[int]) -> None:
        """Saves the state after the request's computed tokens, if this is a place for it and there is room.

        Nobody knows where an answer will end, so its state is saved regularly, in place of the previous one.
        """
        position = request.num_computed_tokens
        is_planned = position in request.save_positions
        is_in_answer = position > len(request.prompt.token_ids) and position % self._answer_interval == 0
        if not (is_planned or is_in_answer) or not (request.block_hashes and self.capacity):
            return
        key = self._key(request, position)
        if key in self._block_pool.cached_states:
            self.touch(request, position)
            return
        if not is_planned:
            self._replace_answer_state(request, position)
        self._make_room()
        self.pending_copies.append(
            BlockCopy(state_blocks, self._block_pool.cache_state(key, self._blocks_per_state))
        )

    def touch(self, request: EngineRequest, position: int) -> None:
        """Makes the state for the request's first `position` tokens the last to be evicted, if it exists."""
        if position:
            self._block_pool.touch_state(self._key(request, position))

    def on_stopped(self, request: EngineRequest) -> None:
        """Renews the states that a request has saved, since its next turn comes only after its answer."""
        for position in (*request.save_positions, request.answer_save_position):
            if position <= request.num_computed_tokens:
                self.touch(request, position)

    def _replace_answer_state(self, request: EngineRequest, position: int) -> None:
        if request.answer_save_position:
            previous_key = self._key(request, request.answer_save_position)
            if previous_key not in self._protected:
                self._block_pool.evict(previous_key)
        request.answer_save_position = position

    def _make_room(self) -> None:
        """At capacity, evicts the least recently used state that is not protected."""
        states = self._block_pool.cached_states
        if len(states) >= self.capacity:
            self._limit_protected()
            self._block_pool.evict(next(key for key in states if key not in self._protected))

    def _limit_protected(self) -> None:
        while len(self._protected) > self.capacity // 2:
            del self._protected[next(iter(self._protected))]

    def _key(self, request: EngineRequest, position: int) -> CacheKey:
        return request.block_hashes[position // self._block_size - 1], self.group_index
