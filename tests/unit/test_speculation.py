"""The n-gram proposer, the choice of draft lengths and `--speculative-config`, without a model."""

import json
import random
from collections import Counter

import pytest

from support.scheduling import make_scheduler
from triptych.cli.flags import to_arguments
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.settings.speculative_config import NgramConfig, ngram_config
from triptych.decoder.scheduling.ngram_proposer import NgramIndex, NgramProposer
from triptych.decoder.scheduling.request import EngineRequest, OutputKind

NGRAM = NgramConfig(num_speculative_tokens=5, prompt_lookup_min=2, prompt_lookup_max=4)
TEXT = list(range(100, 300))


def find_by_scanning(token_ids, min_size, max_size, near):
    for size in range(max_size, min_size - 1, -1):
        ends = [
            end for end in range(size, len(token_ids)) if token_ids[end - size : end] == token_ids[-size:]
        ]
        if ends:
            return min(ends, key=lambda end: (abs(end - near), -end))
    return None


@pytest.mark.parametrize(("min_size", "max_size"), [(1, 1), (1, 4), (2, 3), (3, 3), (2, 9)])
def test_the_index_finds_what_a_scan_finds(min_size, max_size):
    rng = random.Random(0)
    token_ids = [0]
    index = NgramIndex(token_ids, min_size, max_size)
    found = []
    while len(token_ids) < 90:
        near = rng.randrange(len(token_ids))
        found.append(index.find(near))
        assert found[-1] == find_by_scanning(token_ids, min_size, max_size, near)
        token_ids += rng.choices(range(4), k=rng.randint(1, 3))
    assert any(found)


class CountingList(list):
    num_reads = 0

    def __getitem__(self, key):
        value = super().__getitem__(key)
        self.num_reads += len(value) if isinstance(key, slice) else 1
        return value


@pytest.mark.parametrize("prompt", [range(5000), [1, 2] * 2500], ids=["distinct", "repetitive"])
def test_a_lookup_reads_few_tokens_of_a_long_prompt(prompt):
    token_ids = CountingList(prompt)
    index = NgramIndex(token_ids, 2, 4)
    index.find(near=0)
    token_ids.num_reads = 0
    token_ids += [1, 2]
    assert index.find(near=0)
    assert token_ids.num_reads < 300


def test_guesses_go_on_through_a_repetition_that_reaches_the_end():
    proposer = NgramProposer([9, 1, 2, 1, 2], NGRAM)
    proposer.update()
    assert [token_id for token_id, _ in proposer.guesses()] == [1, 2, 1, 2, 1]


def generate(answers, stop=(), **changes):
    """Runs a scheduler for a model that gives these answers to TEXT. Returns it, and each step's chunks."""
    limits = {"num_blocks": 4000, "max_model_len": 999, "max_num_batched_tokens": 256, "max_num_seqs": 32}
    scheduler = make_scheduler(speculation=NGRAM, **limits | changes)
    for request_id, answer in enumerate(answers):
        params = SamplingParams(len(answer), stop_token_ids=stop)
        scheduler.add_request(EngineRequest(request_id, Prompt(tuple(TEXT)), params))
    steps = []
    while scheduler.requests:
        step = scheduler.schedule()
        sampled = {}
        for chunk in step.scheduled:
            truth = TEXT + answers[chunk.request_id]
            for position in chunk.outputs.get(OutputKind.SAMPLE, ()):
                if chunk.token_ids[position - chunk.start] != truth[position]:
                    break
                sampled.setdefault(chunk.request_id, []).append(truth[position + 1])
        scheduler.update_from_output(step, sampled)
        steps.append(step)
    assert not scheduler.speculator.proposers
    return scheduler, steps


def misleading(length):
    """An answer that matches two tokens of TEXT again and again, and never goes on as TEXT does."""
    return [token_id for start in range(0, length, 3) for token_id in (*TEXT[start : start + 2], start + 500)]


@pytest.mark.parametrize("max_num_seqs", [1, 32])
def test_a_copy_with_edits_gets_full_drafts(max_num_seqs):
    scheduler, steps = generate(
        [[*TEXT[:70], 1, *TEXT[71:140], 2, 3, *TEXT[150:]]], max_num_seqs=max_num_seqs
    )
    assert len(steps) < 50
    assert all(step.is_decode_only for step in steps[1:])
    draft_lens = [step.scheduled[0].num_draft_tokens for step in steps]
    assert Counter(draft_lens).most_common(1)[0][0] == max(draft_lens) == 5
    stats = scheduler.speculator.stats
    assert stats.num_drafts == len(steps) - draft_lens.count(0)
    assert stats.num_draft_tokens == sum(draft_lens)
    assert stats.num_accepted_tokens == 192 - len(steps)
    assert stats.num_accepted_tokens_per_pos == sorted(stats.num_accepted_tokens_per_pos, reverse=True)


def test_guesses_that_keep_missing_are_not_verified_until_they_hit_again():
    scheduler, _ = generate([misleading(150)])
    assert scheduler.speculator.stats.num_draft_tokens == 1
    _, steps = generate([misleading(90) + TEXT[100:]])
    assert len(steps) < 90 + 40


def test_drafts_shrink_as_the_batch_grows_and_go_to_the_requests_that_hit():
    def draft_lens(answers):
        _, steps = generate(answers)
        return [chunk.num_draft_tokens for chunk in steps[12].scheduled]

    assert draft_lens([TEXT] * 2) == [5, 5]
    assert draft_lens([misleading(150), TEXT, misleading(150)]) == [0, 5, 0]
    assert 0 < sum(draft_lens([TEXT] * 8)) <= 8
    assert draft_lens([TEXT] * 16) == [0] * 16


def test_no_draft_holds_a_stop_token():
    _, steps = generate([TEXT], stop=(150,))
    assert any(step.scheduled[0].num_draft_tokens for step in steps)
    assert all(150 not in step.scheduled[0].token_ids for step in steps[1:])


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"method": "ngram"}, (5, 5)),
        ({"method": "ngram", "prompt_lookup_max": 3, "prompt_lookup_min": None}, (3, 3)),
        ({"method": "ngram_gpu", "prompt_lookup_min": 7}, (7, 7)),
        ({"model": "[ngram]", "prompt_lookup_min": 2, "prompt_lookup_max": 4}, (2, 4)),
    ],
)
def test_the_flag_has_vllms_defaults(parse, options, sizes):
    [settings] = parse(
        "serve", "a", "--speculative-config", json.dumps(options | {"num_speculative_tokens": 3})
    )
    assert ngram_config(settings.speculative_config) == NgramConfig(3, *sizes)


def test_dotted_keys_reach_the_decoder(parse):
    flags = ["--speculative-config.method", "ngram", "--speculative_config.num_speculative_tokens=2"]
    [settings] = parse("serve", "a", *flags)
    expected = Settings("a", speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    assert parse("decoder", "a", *to_arguments(settings, "decoder")) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_speculative_tokens": None}, "needs num_speculative_tokens"),
        ({"num_speculative_tokens": 0}, "num_speculative_tokens is 0, not a whole number from 1 to 256"),
        ({"num_speculative_tokens": True}, "num_speculative_tokens is true"),
        ({"prompt_lookup_max": "4"}, 'prompt_lookup_max is "4"'),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "above prompt_lookup_max"),
    ],
)
def test_bad_options_name_the_cause(parse, options, message):
    value = json.dumps({"method": "ngram", "num_speculative_tokens": 3} | options)
    assert message in parse("serve", "a", "--speculative-config", value)
