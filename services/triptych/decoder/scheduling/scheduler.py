"""Continuous batching under one token budget.

There is no prefill or decode phase: a request has tokens, some of them computed, and each step computes
as many more as the budget allows. Running requests come first. When blocks run out the newest is preempted,
and later recomputed. A live request is passed over while it waits for audio. A step is `schedule`, then the
model, then `commit`.
"""

import bisect
from collections.abc import Mapping
from operator import attrgetter

from triptych.core.errors import invalid
from triptych.core.kv_cache_spec import cdiv
from triptych.core.prompt import Prompt
from triptych.core.sampling import FinishReason, SamplingParams
from triptych.decoder.scheduling.block_pool import BlockPool
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.media_gate import MediaGate
from triptych.decoder.scheduling.plan import Chunk, Progress, StepPlan
from triptych.decoder.scheduling.request import Request


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.blocks)
        self.media = MediaGate(capacity.embedding_tokens)
        self.requests: dict[int, Request] = {}
        self.running: list[Request] = []
        self.preemptions = 0
        self.waiting: list[Request] = []
        self._preempted: list[int] = []
        self._most_blocks = capacity.most_blocks

    def add(self, request_id: int, prompt: Prompt, sampling: SamplingParams) -> None:
        """Refuses, and changes nothing, if the request could not run even alone."""
        tokens = [*prompt.token_ids, *prompt.resumed_token_ids]
        length, longest = len(tokens), self.capacity.longest_request
        limit = "--max-model-len" if longest == self.capacity.context_length else "--kv-cache-memory-bytes"
        if prompt.is_streaming and (segment := prompt.spans[0].length) >= longest:
            problem = f"--max-segment-seconds makes {segment} tokens, but {limit} allows {longest - 1}"
            raise invalid("audio", problem)
        if length >= longest:
            raise invalid("messages", f"the prompt has {length} tokens, but {limit} allows {longest - 1}")
        max_length = min(len(prompt.token_ids) + sampling.max_tokens, longest)
        request = Request(request_id, prompt, max_length, sampling.stop_token_ids, tokens)
        request.heard = 0 if prompt.is_streaming else None
        self.requests[request_id] = request
        self._enqueue(request)

    def supply(self, request_id: int, span: int) -> None:
        """The embeddings of a wanted span have come."""
        request = self.requests[request_id]
        if self.media.supply(request, span):
            self._enqueue(request)

    def extend(self, request_id: int, positions: int) -> None:
        """A live request's audio has come for so many more positions."""
        request = self.requests[request_id]
        if not request.heard:
            self.supply(request_id, 0)
        request.heard = (request.heard or 0) + positions

    def abort(self, request_id: int) -> None:
        """Also ends a finished request. An unknown id is no error."""
        if request := self.requests.pop(request_id, None):
            self.media.release(request)
            if request in self.running:
                self._evict(request)
            elif request in self.waiting:
                self.waiting.remove(request)

    def schedule(self, extra_tokens: int | None = None) -> StepPlan:
        """`extra_tokens` shortens this step, to one token for each running request and so many more."""
        chunks: list[Chunk] = []
        budget = self.capacity.step_tokens
        if extra_tokens is not None:
            budget = min(budget, len(self.running) + extra_tokens)
        # A preemption shortens the list, but only from its end.
        for request in self.running:
            if budget and request.computed < request.ready and self._grow(request):
                chunks.append(_next_chunk(request, budget, fills_cross=False))
                budget -= len(chunks[-1].tokens)
        # Blocks that a preemption has just freed are for those still running.
        while budget and not self._preempted and (admitted := self._admit()):
            chunks.append(_next_chunk(admitted, budget, fills_cross=bool(admitted.cross_blocks)))
            # Filling a cross-attention table is a step's worth of work by itself.
            budget = 0 if admitted.cross_blocks else budget - len(chunks[-1].tokens)
        preempted, self._preempted = self._preempted, []
        return StepPlan(chunks, self.media.ask(), preempted)

    def commit(self, plan: StepPlan, tokens: Mapping[int, int]) -> list[Progress]:
        """`tokens` has one for each chunk that samples. Requests aborted since `schedule` are passed over."""
        progress = []
        for chunk in plan.chunks:
            if request := self.requests.get(chunk.request_id):
                request.computed = chunk.end
                self._publish(request, chunk)
                if self.capacity.window:
                    self._slide(request)
                if chunk.samples:
                    progress.append(self._append(request, tokens[request.id]))
        return progress

    def preempt_newest(self) -> Request:
        newest = self.running[-1]
        self.preemptions += 1
        self._preempted.append(newest.id)
        self._evict(newest)
        self._enqueue(newest)
        return newest

    def _append(self, request: Request, token: int) -> Progress:
        request.tokens.append(token)
        if request.heard is None:
            self.media.release(request)
        finish_reason = None
        if token in request.stop_token_ids:
            finish_reason = FinishReason.STOP
        elif len(request.tokens) == request.max_length:
            finish_reason = FinishReason.LENGTH
        if finish_reason:
            self.abort(request.id)
        is_first = (
            len(request.tokens) == len(request.prompt.token_ids) + len(request.prompt.resumed_token_ids) + 1
        )
        return Progress(request.id, token, is_first, request.cached_tokens or 0, finish_reason)

    def _enqueue(self, request: Request) -> None:
        """A request without its embeddings waits at the gate instead, where it holds up no other."""
        if not request.prompt.spans or self._has_media(request, self._match(request)):
            bisect.insort(self.waiting, request, key=attrgetter("id"))

    def _admit(self) -> Request | None:
        """Starts the oldest waiting request, if there are blocks for all its tokens."""
        while self.waiting and len(self.running) < self.capacity.step_requests:
            request = self.waiting[0]
            matched = self._match(request)
            if not self._has_media(request, matched):
                # The cached blocks that covered a picture have been overwritten meanwhile.
                del self.waiting[0]
                continue
            own = self._blocks_needed(request) - len(matched)
            fresh = self.pool.allocate(own + self.capacity.cross_blocks, matched)
            if fresh is None:
                return None
            request.blocks, request.cross_blocks = matched + fresh[:own], fresh[own:]
            request.computed = len(matched) * self.capacity.block_size
            if request.cached_tokens is None:
                request.cached_tokens = request.computed
            self.running.append(self.waiting.pop(0))
            return request
        return None

    def _grow(self, request: Request) -> bool:
        """Finds a slot for the request's newest token. False if it had to be preempted itself."""
        while len(request.blocks) < self._blocks_needed(request):
            if fresh := self.pool.allocate(1):
                request.blocks = request.blocks + fresh
            elif self.preempt_newest() is request:
                return False
        return True

    def _blocks_needed(self, request: Request) -> int:
        return min(cdiv(len(request.tokens) - request.passed, self.capacity.block_size), self._most_blocks)

    def _slide(self, request: Request) -> None:
        """Frees the blocks that no later token will see."""
        count = (request.computed + 1 - self.capacity.window - request.passed) // self.capacity.block_size
        if count > 0:
            self.pool.release(request.blocks[:count])
            request.blocks = request.blocks[count:]
            request.passed += count * self.capacity.block_size

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(request.blocks + request.cross_blocks)
        request.blocks, request.cross_blocks, request.computed, request.passed = [], [], 0, 0

    def _has_media(self, request: Request, matched: list[int]) -> bool:
        return self.media.lets_pass(
            request, request.spans_needed_after(len(matched) * self.capacity.block_size)
        )

    def _match(self, request: Request) -> list[int]:
        # The last token is always computed, since the next is chosen from its logits.
        return self.pool.match(request.block_hashes(len(request.tokens) - 1, self.capacity.block_size))

    def _publish(self, request: Request, chunk: Chunk) -> None:
        size = self.capacity.block_size
        in_window = chunk.end <= (self.capacity.window or chunk.end)
        if self.capacity.prefix_caching and in_window and chunk.end // size > chunk.start // size:
            hashes = request.block_hashes(chunk.end, size)
            for index in range(chunk.start // size, len(hashes)):
                self.pool.publish(request.blocks[index], hashes[index])


def _next_chunk(request: Request, budget: int, fills_cross: bool) -> Chunk:
    start = request.computed
    tokens = request.tokens[start : min(start + budget, request.ready)]
    samples = start + len(tokens) == len(request.tokens)
    return Chunk(
        request.id, start, tokens, request.blocks, request.cross_blocks, fills_cross, samples, request.passed
    )
