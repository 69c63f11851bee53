"""Random arrivals, aborts, delays, drafts, cache groups and pool sizes, against a model with known answers.

The fake model writes into each cache slot a digest of all that came before, and reads the slots back. So a
block that is shared wrongly, overwritten, freed too early or skipped is noticed at once. Its recurrent
layer has nothing but the digest in its state's blocks, which it updates in place.
"""

import random
import zlib
from dataclasses import replace

import pytest

from triptych.core.errors import InvalidRequest
from triptych.core.kv_cache_spec import (
    CrossAttentionGroup,
    KVCacheGroup,
    RecurrentStateGroup,
    SlidingWindowGroup,
)
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.request import EngineRequest, OutputKind
from triptych.decoder.scheduling.scheduler import Scheduler

EOS_TOKEN_ID = 0
VOCAB_SIZE = 25
MAX_SPAN_LENGTH = 6
FULL = KVCacheGroup(())
GROUP_CHOICES = [
    (FULL,),
    (FULL, CrossAttentionGroup((), num_encoder_tokens=5)),
    (SlidingWindowGroup((), 5),),
    (SlidingWindowGroup((), 3), SlidingWindowGroup((), 9), FULL),
    (FULL, RecurrentStateGroup((), num_blocks=3)),
    (FULL, RecurrentStateGroup((), num_blocks=2)),
    (SlidingWindowGroup((), 5), FULL, RecurrentStateGroup((), num_blocks=1)),
]


def digest(value):
    return zlib.crc32(repr(value).encode())


def true_states(prompt, token_ids):
    """What the fake model caches at each position."""
    return advance(prompt, token_ids, start=0, state=None)


def advance(prompt, token_ids, start, state):
    """The digests after each of the tokens from position `start` on, given the digest before them."""
    if not start:
        cross_keys = [span.key for span in prompt.spans if span.use is SpanUse.CROSS_ATTEND]
        state = digest((prompt.cache_salt, *cross_keys))
    states = []
    for position, token_id in enumerate(token_ids, start):
        media = [
            (span.key, position - span.start, span.is_bidirectional and span.length)
            for span in prompt.spans
            if span.use is SpanUse.REPLACE and span.start <= position < span.end
        ]
        state = digest((state, token_id, *media))
        states.append(state)
    return states


def next_token(prompt, token_ids):
    return true_states(prompt, token_ids)[-1] % VOCAB_SIZE


def random_prompt(rng, has_cross_attention):
    length = rng.randint(1, 30)
    spans = [MediaSpan(rng.choice("ab"), 0, 5, SpanUse.CROSS_ATTEND)] if has_cross_attention else []
    position = 0
    while not has_cross_attention and rng.random() < 0.6 and position < length:
        start = rng.choice([position, rng.randrange(position, length)])
        span_length = rng.randint(1, min(length - start, MAX_SPAN_LENGTH))
        spans.append(MediaSpan(rng.choice("ab"), start, span_length, is_bidirectional=rng.random() < 0.3))
        position = spans[-1].end
    return Prompt(tuple(rng.choices([1, 2], [20, 1], k=length)), tuple(spans), rng.choice(["", "", "salt"]))


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        groups = rng.choice(GROUP_CHOICES)
        self.config = SchedulerConfig(
            num_blocks=rng.randint(4, 24) * len(groups),
            block_size=rng.choice([1, 2, 4, 7]),
            kv_cache_groups=groups,
            max_num_batched_tokens=rng.choice([1, 3, 8, 40]),
            max_num_seqs=rng.randint(1, 8),
            max_model_len=48,
            max_embedding_tokens=rng.choice([1, 12, 100]),
            max_bidirectional_tokens=MAX_SPAN_LENGTH,
            enable_prefix_caching=rng.random() < 0.8,
            prompt_tail_tokens=rng.choice([0, 3]),
            answer_save_interval=rng.choice([1, 6]),
        )
        self.has_parents = rng.random() < 0.6
        self.abort_rate = 0.03
        self.priorities = [0, 0, 0, -1, 1]
        self.scheduler = Scheduler(self.config)
        self.kv_cache = {}
        self.prompts = {}
        self.token_ids = {}
        self.held_spans = {}
        self.spans_in_transit = []
        self.ended = set()
        self.num_steps = 0
        self.num_cached_tokens = 0
        self.num_accepted_drafts = 0
        self.recurrent_outputs = {}

    def run(self):
        for request_id in range(30):
            self.add_request(request_id)
            for _ in range(self.rng.choice([0, 0, 1, 6])):
                self.step()
        while self.scheduler.requests:
            self.step()
        return self

    def run_under_load(self, max_requests):
        """Keeps 12 requests in the scheduler until the first 12 have ended. Returns whether they have."""
        self.abort_rate = 0
        # More urgent requests may starve the others, by design.
        self.priorities = [0]
        for request_id in range(max_requests):
            self.add_request(request_id)
            while len(self.scheduler.requests) == 12:
                self.step()
            if request_id >= 12 and min(self.scheduler.requests, default=12) >= 12:
                return True
        return False

    def add_request(self, request_id):
        has_cross_attention = isinstance(self.config.kv_cache_groups[-1], CrossAttentionGroup)
        prompt = random_prompt(self.rng, has_cross_attention)
        if self.prompts and self.rng.random() < 0.2:
            earlier_id = self.rng.choice(list(self.prompts))
            next_turn = (*self.token_ids[earlier_id], *prompt.token_ids[:3])
            prompt = replace(self.prompts[earlier_id], token_ids=next_turn[:40])
        priority = self.rng.choice(self.priorities) if self.has_parents else 0
        params = SamplingParams(self.rng.randint(1, 20), stop_token_ids={EOS_TOKEN_ID}, priority=priority)
        parent_id = self.rng.choice(["", "", "a", "a", "b"]) if self.has_parents else ""
        try:
            self.scheduler.add_request(EngineRequest(request_id, prompt, params, parent_id=parent_id))
        except InvalidRequest:
            assert self.config.num_blocks_needed(len(prompt.token_ids)) > self.config.num_blocks
            return
        self.prompts[request_id] = prompt
        self.token_ids[request_id] = list(prompt.token_ids)
        self.held_spans[request_id] = set()

    def maybe_abort(self):
        if self.scheduler.requests and self.rng.random() < self.abort_rate:
            request_id = self.rng.choice(list(self.scheduler.requests))
            self.scheduler.remove_request(request_id)
            self.ended.add(request_id)

    def deliver_some_embeddings(self):
        for request_id, span in [each for each in self.spans_in_transit if self.rng.random() < 0.3]:
            self.spans_in_transit.remove((request_id, span))
            if request_id not in self.ended:
                self.held_spans[request_id].add(span)
                self.scheduler.on_embeddings(request_id, span)

    def propose_some_drafts(self):
        for request in self.scheduler.running:
            if self.rng.random() < 0.3:
                draft = []
                for _ in range(self.rng.randint(1, 4)):
                    right = next_token(request.prompt, request.token_ids + draft)
                    draft.append(right if self.rng.random() < 0.7 else 1)
                request.draft_token_ids = draft

    def step(self):
        self.maybe_abort()
        self.deliver_some_embeddings()
        self.propose_some_drafts()
        output = self.scheduler.schedule()
        for request_id, spans in output.spans_to_fetch.items():
            self.spans_in_transit += [(request_id, span) for span in spans]
        self.check_limits(output.scheduled)
        self.check_accounts()

        self.num_steps += 1
        assert self.num_steps < 20_000, "the scheduler makes no progress"

        for copy in output.block_copies:
            self.copy_blocks(copy)
        for chunk in output.scheduled:
            self.write_cache(chunk)
        for chunk in output.scheduled:
            self.read_cache(chunk)
        output = self.maybe_fail(output)
        sampled = {chunk.request_id: self.sample(chunk) for chunk in output.scheduled if chunk.outputs}

        self.maybe_abort()
        for token_output in self.scheduler.update_from_output(output, sampled):
            assert token_output.request_id not in self.ended
            assert EOS_TOKEN_ID not in token_output.token_ids[:-1]
            self.token_ids[token_output.request_id] += token_output.token_ids
            self.num_cached_tokens += token_output.num_cached_tokens
            self.num_accepted_drafts += len(token_output.token_ids) - 1
            if token_output.finish_reason:
                self.ended.add(token_output.request_id)

    def maybe_fail(self, output):
        """Treats the step as failed after it has run, as the engine would. Returns what is left of it."""
        if self.rng.random() >= self.abort_rate:
            return output
        for chunk in output.scheduled:
            request = self.scheduler.requests[chunk.request_id]
            if len(output.scheduled) > 1:
                self.scheduler.preempt(request)
            else:
                self.scheduler.kv_cache_manager.evict_computed_blocks(request)
                self.scheduler.remove_request(request.request_id)
                self.ended.add(request.request_id)
        return replace(output, scheduled=[])

    def copy_blocks(self, copy):
        assert not set(copy.sources) & set(copy.destinations)
        for source, destination in zip(copy.sources, copy.destinations, strict=True):
            for offset in range(self.config.block_size):
                self.kv_cache[destination, offset] = self.kv_cache[source, offset]

    def state_slots(self, group, table):
        assert len(table.block_ids) == group.num_blocks
        return [self.slot(table, index) for index in range(group.num_blocks * self.config.block_size)]

    def update_state(self, group, table, chunk):
        """Continues from whatever the state's blocks hold. Each slot has the digest and its own index."""
        slots = self.state_slots(group, table)
        before = self.kv_cache[slots[0]][1] if chunk.start else None
        if chunk.start:
            assert [self.kv_cache[slot] for slot in slots] == [(index, before) for index in range(len(slots))]
        outputs = advance(self.prompts[chunk.request_id], chunk.token_ids, chunk.start, before)
        self.recurrent_outputs[chunk.request_id] = outputs
        for index, slot in enumerate(slots):
            self.kv_cache[slot] = (index, outputs[-1])

    def states(self, chunk):
        token_ids = self.token_ids[chunk.request_id][: chunk.start] + chunk.token_ids
        return true_states(self.prompts[chunk.request_id], token_ids)

    def slot(self, table, position):
        assert position >= table.num_evicted_tokens
        index, offset = divmod(position - table.num_evicted_tokens, self.config.block_size)
        return table.block_ids[index], offset

    def write_cache(self, chunk):
        known = self.token_ids[chunk.request_id][chunk.start : chunk.end]
        assert chunk.token_ids[: len(known)] == known != []
        for index, span in enumerate(self.prompts[chunk.request_id].spans):
            overlaps = span.start < chunk.end and chunk.start < span.end
            if overlaps if span.use is SpanUse.REPLACE else chunk.writes_cross_cache:
                assert index in self.held_spans[chunk.request_id]
            if overlaps and span.is_bidirectional:
                assert chunk.start <= span.start and span.end <= chunk.end
                assert range(span.start, span.end) in chunk.bidirectional_spans

        states = self.states(chunk)
        for group, table in zip(self.config.kv_cache_groups, chunk.block_tables, strict=True):
            if group.holds_decoder_tokens:
                for position in range(chunk.start, chunk.end):
                    self.kv_cache[self.slot(table, position)] = (group, states[position])
            elif isinstance(group, RecurrentStateGroup):
                self.update_state(group, table, chunk)
            elif chunk.writes_cross_cache:
                for position in range(group.num_encoder_tokens):
                    self.kv_cache[self.slot(table, position)] = (group, chunk.request_id)

    def read_cache(self, chunk):
        states = self.states(chunk)
        for group, table in zip(self.config.kv_cache_groups, chunk.block_tables, strict=True):
            if isinstance(group, RecurrentStateGroup):
                assert self.recurrent_outputs[chunk.request_id] == states[chunk.start :]
                assert {self.kv_cache[slot][1] for slot in self.state_slots(group, table)} == {states[-1]}
                continue
            if not group.holds_decoder_tokens:
                for position in range(group.num_encoder_tokens):
                    assert self.kv_cache[self.slot(table, position)] == (group, chunk.request_id)
                continue
            window = getattr(group, "sliding_window", chunk.end)
            for position in range(max(chunk.start + 1 - window, 0), chunk.end):
                assert self.kv_cache[self.slot(table, position)] == (group, states[position])

    def sample(self, chunk):
        self.held_spans[chunk.request_id].clear()
        states = self.states(chunk)
        positions = chunk.outputs[OutputKind.SAMPLE]
        assert positions == range(len(self.token_ids[chunk.request_id]) - 1, chunk.end)
        sampled = []
        for position in positions:
            sampled.append(states[position] % VOCAB_SIZE)
            if sampled[-1:] != chunk.token_ids[position + 1 - chunk.start :][:1]:
                break
        return sampled

    def check_limits(self, chunks):
        assert len({chunk.request_id for chunk in chunks}) == len(chunks)
        overrun = MAX_SPAN_LENGTH - 1 if any(chunk.bidirectional_spans for chunk in chunks) else 0
        assert sum(len(chunk.token_ids) for chunk in chunks) <= self.config.max_num_batched_tokens + overrun
        num_logits = sum(len(chunk.outputs.get(OutputKind.SAMPLE, ())) for chunk in chunks)
        assert max(len(chunks), num_logits) <= self.config.max_num_seqs

    def check_accounts(self):
        manager = self.scheduler.kv_cache_manager
        assert set(manager.block_tables) == {request.request_id for request in self.scheduler.running}
        tables = [table for request_tables in manager.block_tables.values() for table in request_tables]
        held_blocks = {block for table in tables for block in table.block_ids}
        assert manager.block_pool.num_free_blocks == self.config.num_blocks - len(held_blocks)
        saved_blocks = [block for blocks in manager.block_pool.cached_states.values() for block in blocks]
        assert len(saved_blocks) == len(set(saved_blocks) - held_blocks) <= self.config.num_blocks // 2
        num_embeds = [
            sum(request.prompt.spans[span].num_embeds for span in self.held_spans[request_id])
            for request_id, request in self.scheduler.requests.items()
        ]
        assert sum(num_embeds) <= self.config.max_embedding_tokens + max(num_embeds, default=0)


@pytest.mark.parametrize(
    "first_seed", [0, 20, 40, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(60, 400, 20))]
)
def test_every_request_ends_with_the_right_blocks_and_none_is_leaked(first_seed):
    simulations = [Simulation(seed).run() for seed in range(first_seed, first_seed + 20)]
    for simulation in simulations:
        scheduler = simulation.scheduler
        assert simulation.ended == set(simulation.prompts)
        assert scheduler.kv_cache_manager.block_pool.num_free_blocks == simulation.config.num_blocks
        assert scheduler.embedding_manager.num_reserved_tokens == 0
        assert scheduler.embedding_manager._num_free_tokens == simulation.config.max_embedding_tokens
        policy = scheduler.policy
        assert not any(
            [policy.waiting, policy._num_requests, policy._num_prompt_tokens, policy._large_parents]
        )
        fair_queue = policy._fair_queue
        assert all(time - fair_queue._virtual_time < 1e-6 for time in fair_queue._last_finish_times.values())
    assert any(simulation.scheduler.num_preemptions for simulation in simulations)
    assert any(simulation.num_cached_tokens for simulation in simulations)
    assert any(simulation.num_accepted_drafts for simulation in simulations)
    recurrent = [simulation for simulation in simulations if simulation.config.state_group_index]
    assert any(simulation.num_cached_tokens for simulation in recurrent)
    assert not any(simulation.num_accepted_drafts for simulation in recurrent)


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 200, 20))]
)
def test_no_request_starves_while_new_ones_keep_coming(first_seed):
    for seed in range(first_seed, first_seed + 20):
        assert Simulation(seed).run_under_load(max_requests=300), seed
