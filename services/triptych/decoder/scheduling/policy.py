"""The scheduling policy: who is served next, and who is preempted, so that no client holds up the others.

A client's request may be many engine requests: its choices, its prompts or a recording's windows. As in
vLLM, it is called their *parent*. Fairness is between parents of equal priority, and a lower priority value
goes before all that.
"""

import bisect
import itertools
from collections import Counter
from operator import attrgetter

from triptych.core.fair_queue import FairQueue
from triptych.core.kv_cache_spec import cdiv
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.request import EngineRequest

LARGE_PREFILL_STEPS = 8
"""A parent is large if its prompts together fill more steps than this."""
LARGE_BUDGET_DIVISOR = 16
"""A large parent's share of a step is the token budget over this. More requests than that also make it large.

On a CPU the share is 16 tokens, which take about as long as a decode step of one request.
"""
MIN_LONG_CONTEXT = 2048
"""Within this much context attention is a small part of a token's cost, however small the budget."""
MAX_PREFILL_TOKEN_COST = 4
"""The most tokens that a prefill's token counts as at a long context. Shorter chunks would be inefficient."""

_queue_order = attrgetter("priority", "finish_time", "request_id")


class FairPolicy:
    """Holds the waiting queue, orders prefills by weighted fair queuing, and limits large parents."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.waiting: list[EngineRequest] = []
        """The requests that wait for blocks and budget, by priority and then by virtual finish time."""
        self._block_size = config.block_size
        self._token_budget = config.max_num_batched_tokens
        self._max_small_tokens = LARGE_PREFILL_STEPS * self._token_budget
        self._long_context = max(self._max_small_tokens, MIN_LONG_CONTEXT)
        self._share = max(self._token_budget // LARGE_BUDGET_DIVISOR, 1)
        self._fair_queue = FairQueue()
        # These three are by parent id, and count all unfinished requests.
        self._num_requests: Counter[str] = Counter()
        self._num_prompt_tokens: Counter[str] = Counter()
        self._large_parents: set[str] = set()
        self._num_limited_steps = 0

    def add_request(self, request: EngineRequest) -> None:
        """Counts a new request towards its parent's size."""
        self._resize_parent(request, sign=1)

    def remove_request(self, request: EngineRequest) -> None:
        """Forgets a request that has ended, wherever it was."""
        self._resize_parent(request, sign=-1)
        self._set_cost(request, 0)
        index = bisect.bisect_left(self.waiting, _queue_order(request), key=_queue_order)
        if self.waiting[index : index + 1] == [request]:
            del self.waiting[index]

    def enqueue(self, request: EngineRequest, num_uncached_tokens: int) -> None:
        """Adds a request to `waiting`. One that has been there before keeps its place."""
        if not request.finish_time:
            self._set_cost(request, num_uncached_tokens)
        bisect.insort(self.waiting, request, key=_queue_order)

    def on_admitted(self, request: EngineRequest) -> None:
        """Takes a request out of `waiting`, and corrects its cost for what the prefix cache has now."""
        self.waiting.remove(request)
        num_uncached_tokens = request.num_tokens - request.num_computed_tokens
        request.num_recomputed_tokens += max(num_uncached_tokens - request.remaining_cost, 0)
        self._set_cost(request, num_uncached_tokens)

    def on_prefilled(self, request: EngineRequest, num_tokens: int) -> None:
        """Records that a step has computed `num_tokens` of a request's prefill."""
        cost = min(num_tokens, request.remaining_cost)
        request.remaining_cost -= cost
        self._fair_queue.advance(cost)

    def max_chunk_tokens(self, request: EngineRequest) -> int:
        """The most tokens of a request's prefill in one step."""
        # Attention makes a token cost more the later it is, and a newcomer waits for the step under way.
        token_cost = 1 + request.num_computed_tokens // (2 * self._long_context)
        return cdiv(self._token_limit(request), min(token_cost, MAX_PREFILL_TOKEN_COST))

    def limit_decodes(self, decodes: list[EngineRequest]) -> list[EngineRequest]:
        """Returns the decodes within each parent's limit. A large parent's requests take turns."""
        if not self._large_parents or len({request.parent_id for request in decodes}) == len(decodes):
            return decodes
        self._num_limited_steps += 1
        used: Counter[str] = Counter()
        selected = []
        for request in sorted(decodes, key=attrgetter("last_turn")):
            if request.parent_id in self._large_parents:
                if used[request.parent_id] >= self._token_limit(request):
                    continue
                # A decode reads its whole context, so a long one counts as several tokens.
                used[request.parent_id] += cdiv(request.num_tokens, self._long_context)
                request.last_turn = self._num_limited_steps
            selected.append(request)
        return selected

    def next_prefill(
        self, prefills: list[EngineRequest], running: list[EngineRequest], can_admit: bool
    ) -> EngineRequest | None:
        """Returns the request to prefill next: one of the running `prefills`, or else a waiting one."""
        first_prefill = min(prefills, key=_queue_order, default=None)
        earlier = self.waiting
        if first_prefill:
            earlier = earlier[: bisect.bisect(earlier, _queue_order(first_prefill), key=_queue_order)]
        if not (can_admit and earlier):
            return first_prefill
        # A parent that has nothing running goes ahead of further requests of one that has.
        running_parents = {request.parent_id for request in running}
        most_urgent = itertools.takewhile(lambda each: each.priority == earlier[0].priority, earlier)
        candidate = next((each for each in most_urgent if each.parent_id not in running_parents), earlier[0])
        # Overtaking a prefill of the same prefix would compute that prefix twice.
        return next((each for each in prefills if self.next_block_is_shared(each, candidate)), candidate)

    def next_block_is_shared(self, prefill: EngineRequest, other: EngineRequest) -> bool:
        """Whether the block that `prefill` computes next is also in the prefix of `other`."""
        index = prefill.num_computed_tokens // self._block_size
        if index >= min(len(prefill.block_hashes), len(other.block_hashes)):
            return False
        return prefill.block_hashes[index] == other.block_hashes[index]

    def victim(self, running: list[EngineRequest]) -> EngineRequest:
        """Returns the request to preempt: of the least urgent, the newest of the parent with most running."""
        num_running = Counter(request.parent_id for request in running)
        return max(reversed(running), key=lambda request: (request.priority, num_running[request.parent_id]))

    def victim_for(self, candidate: EngineRequest, running: list[EngineRequest]) -> EngineRequest | None:
        """Returns a request that a waiting one may preempt in order to start, if there is any."""
        if any(request.priority > candidate.priority for request in running):
            return self.victim(running)
        running = [request for request in running if request.priority == candidate.priority]
        parent_ids = {request.parent_id for request in running}
        if candidate.parent_id in parent_ids:
            return None
        # The victim's parent keeps a running request, so it cannot preempt in return.
        if len(parent_ids) < len(running):
            return self.victim(running)
        if candidate.parent_id in self._large_parents:
            return None
        # A long prefill holds the blocks of its whole prompt. The prefix cache keeps what it has computed.
        for request in reversed(running):
            if not request.remaining_cost or request.parent_id not in self._large_parents:
                continue
            # Without the second bound, a prefill that the prefix cache does not keep might never end.
            is_later = request.finish_time > candidate.finish_time
            if is_later and request.num_recomputed_tokens < request.num_tokens:
                return request
        return None

    def _token_limit(self, request: EngineRequest) -> int:
        """The most tokens that the request's parent may prefill in a step, and the most that it may decode.

        A small parent's every token waits for a whole step, so beside one a large parent gets only a share.
        It gets a share for each other parent, whose own tokens make the step longer anyway.
        """
        num_parents = len(self._num_requests)
        if request.parent_id in self._large_parents and len(self._large_parents) < num_parents:
            return min(self._share * (num_parents - 1), self._token_budget)
        return self._token_budget

    def _set_cost(self, request: EngineRequest, cost: int) -> None:
        """Changes the tokens that the fair queue expects of a request. More tokens make it finish later."""
        if cost > request.remaining_cost:
            request.finish_time = self._fair_queue.add(request.parent_id, cost - request.remaining_cost)
        elif cost < request.remaining_cost:
            self._fair_queue.cancel(request.parent_id, request.remaining_cost - cost)
        request.remaining_cost = cost

    def _resize_parent(self, request: EngineRequest, sign: int) -> None:
        parent_id = request.parent_id
        self._num_requests[parent_id] += sign
        self._num_prompt_tokens[parent_id] += sign * len(request.prompt.token_ids)
        has_many_requests = self._num_requests[parent_id] > self._share
        if has_many_requests or self._num_prompt_tokens[parent_id] > self._max_small_tokens:
            self._large_parents.add(parent_id)
        else:
            self._large_parents.discard(parent_id)
        if not self._num_requests[parent_id]:
            del self._num_requests[parent_id], self._num_prompt_tokens[parent_id]
