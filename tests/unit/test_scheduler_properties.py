"""Random arrivals, aborts, delays and pool sizes, against a model whose answers are known.

The pretend model writes into each cache slot a digest of all that came before, and reads the slots back.
So a block that is shared wrongly, overwritten or skipped is noticed at once.
"""

import random
import zlib

import pytest

from triptych.core.errors import InvalidRequest
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.scheduler import Scheduler

END_TOKEN = 0


def digest(value):
    return zlib.crc32(repr(value).encode())


def true_states(prompt, tokens):
    state = digest(
        (prompt.cache_salt, *(span.key for span in prompt.spans if span.use is SpanUse.CROSS_ATTEND))
    )
    for position, token in enumerate(tokens):
        media = [
            (span.key, position - span.start)
            for span in prompt.spans
            if span.use is SpanUse.REPLACE and span.start <= position < span.end
        ]
        yield (state := digest((state, token, *media)))


def random_prompt(rng, cross):
    length, spans, position = rng.randint(1, 30), [], 0
    while not cross and rng.random() < 0.6 and position < length:
        start = rng.choice([position, rng.randrange(position, length)])
        spans.append(MediaSpan(rng.choice("ab"), start, rng.randint(1, min(length - start, 6))))
        position = spans[-1].end
    if cross:
        spans.append(MediaSpan(rng.choice("ab"), 0, 5, SpanUse.CROSS_ATTEND))
    return Prompt(tuple(rng.choices([1, 2], [20, 1], k=length)), tuple(spans), rng.choice(["", "", "salt"]))


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.capacity = Capacity(
            blocks=rng.randint(4, 24),
            block_size=rng.choice([1, 2, 4, 7]),
            step_tokens=rng.choice([1, 3, 8, 40]),
            step_requests=rng.randint(1, 8),
            context_length=48,
            embedding_tokens=rng.choice([1, 12, 100]),
            cross_blocks=rng.choice([0, 0, 2]),
            prefix_caching=rng.random() < 0.8,
        )
        self.scheduler = Scheduler(self.capacity)
        self.slots, self.prompts, self.tokens, self.embeddings, self.on_the_way = {}, {}, {}, {}, []
        self.ended = set()
        self.hits = 0

    def arrive(self, request_id):
        prompt = random_prompt(self.rng, self.capacity.cross_blocks)
        try:
            self.scheduler.add(
                request_id, prompt, SamplingParams(self.rng.randint(1, 20), stop_token_ids={END_TOKEN})
            )
        except InvalidRequest:
            assert (
                len(prompt.token_ids)
                > (self.capacity.blocks - self.capacity.cross_blocks) * self.capacity.block_size
            )
            return
        self.prompts[request_id], self.tokens[request_id] = prompt, list(prompt.token_ids)
        self.embeddings[request_id] = set()

    def maybe_abort(self):
        if self.scheduler.requests and self.rng.random() < 0.03:
            request_id = self.rng.choice(list(self.scheduler.requests))
            self.scheduler.abort(request_id)
            self.ended.add(request_id)

    def step(self):
        self.maybe_abort()
        for request_id, span in [each for each in self.on_the_way if self.rng.random() < 0.3]:
            self.on_the_way.remove((request_id, span))
            if request_id not in self.ended:
                self.embeddings[request_id].add(span)
                self.scheduler.supply(request_id, span)
        plan = self.scheduler.schedule()
        self.on_the_way += [
            (request_id, span) for request_id, spans in plan.wanted_spans.items() for span in spans
        ]
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.capacity.step_tokens
        assert len(plan.chunks) <= self.capacity.step_requests
        self.check_accounts()
        sampled = self.execute(plan.chunks)
        self.maybe_abort()
        for progress in self.scheduler.commit(plan, sampled):
            assert progress.request_id not in self.ended
            self.tokens[progress.request_id].append(progress.token)
            self.hits += progress.cached_tokens
            if progress.finish_reason:
                self.ended.add(progress.request_id)

    def slot(self, chunk, position):
        return chunk.blocks[position // self.capacity.block_size], position % self.capacity.block_size

    def execute(self, chunks):
        truths = {
            each.request_id: list(true_states(self.prompts[each.request_id], self.tokens[each.request_id]))
            for each in chunks
        }
        for chunk in chunks:
            assert chunk.tokens == self.tokens[chunk.request_id][chunk.start : chunk.end] != []
            for index, span in enumerate(self.prompts[chunk.request_id].spans):
                touched = span.start < chunk.end and chunk.start < span.end
                if touched if span.use is SpanUse.REPLACE else chunk.fills_cross:
                    assert index in self.embeddings[chunk.request_id]
            if chunk.fills_cross:
                self.slots |= {(block, 0): ("cross", chunk.request_id) for block in chunk.cross_blocks}
            for position in range(chunk.start, chunk.end):
                self.slots[self.slot(chunk, position)] = truths[chunk.request_id][position]
        for chunk in chunks:
            assert [self.slots[self.slot(chunk, each)] for each in range(chunk.end)] == truths[
                chunk.request_id
            ][: chunk.end]
            assert [self.slots[block, 0] for block in chunk.cross_blocks] == [
                ("cross", chunk.request_id)
            ] * self.capacity.cross_blocks
            if chunk.samples:
                self.embeddings[chunk.request_id].clear()
        return {chunk.request_id: truths[chunk.request_id][-1] % 25 for chunk in chunks if chunk.samples}

    def check_accounts(self):
        requests = self.scheduler.requests.values()
        held = {block for request in requests for block in request.blocks + request.cross_blocks}
        assert self.scheduler.pool.free == self.capacity.blocks - len(held)
        rows = [
            sum(each.prompt.spans[span].num_embeds for span in self.embeddings[each.id]) for each in requests
        ]
        assert sum(rows) <= max([self.capacity.embedding_tokens, *rows])

    def run(self):
        for request_id in range(30):
            self.arrive(request_id)
            for _ in range(self.rng.choice([0, 0, 1, 6])):
                self.step()
        for _ in range(20_000):
            if not self.scheduler.requests:
                break
            self.step()
        return self


@pytest.mark.parametrize("first_seed", range(0, 400, 20))
def test_every_request_ends_with_the_right_blocks_and_none_is_leaked(first_seed):
    worlds = [World(seed).run() for seed in range(first_seed, first_seed + 20)]
    for world in worlds:
        assert world.ended == set(world.prompts)
        assert (world.scheduler.pool.free, world.scheduler.media.rows_held) == (world.capacity.blocks, 0)
    assert any(world.scheduler.preemptions for world in worlds)
    assert any(world.hits for world in worlds)
