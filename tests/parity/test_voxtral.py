"""Voxtral Realtime against transformers, on small random weights."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from support import recordings, voxtral
from support.in_process import Stages
from triptych.decoder.execution.runner import Order
from triptych.kernels.reference import ReferenceKernels
from triptych.models.towers.interface import TowerStreamState

CLIPS = [recordings.warble(seed, seconds) for seed, seconds in enumerate((20.03, 14, 0.5))]


@pytest.fixture(scope="module")
def expected(tiny_voxtral):
    tokens = list(map(voxtral.VoxtralOracle(tiny_voxtral).tokens, CLIPS))
    assert len(set(tokens[0])) > 20
    assert tokens[0][:100] != tokens[1][:100]
    return tokens


def listen(stages, engine, rng):
    """Every clip at once, their audio coming in random slices. Gives the tokens, and the most blocks held."""
    tower = stages.tower
    jobs, features = zip(*map(stages.tokenizer.streaming_transcription, CLIPS), strict=True)
    unheard, tokens = list(map(list, features)), [[] for _ in jobs]
    streams, most_blocks = [TowerStreamState(slot) for slot in range(len(jobs))], 0
    for index, job in enumerate(jobs):
        engine.add(index, Order(job.prompt, job.sampling))
    assert list(engine.scheduler.schedule().wanted_spans) == [0, 1, 2]
    while engine.scheduler.requests:
        batch = [(index, each.pop(0)) for index, each in enumerate(unheard) for _ in each[: rng.randrange(8)]]
        if batch:
            owners, tiles = zip(*batch, strict=True)
            rows = tower.encode(torch.from_numpy(np.stack(tiles)), [streams[index] for index in owners])
            for index in set(owners):
                engine.supply(index, 0, rows[torch.tensor(owners) == index, 0])
        for _ in range(rng.randrange(6)):
            if (plan := engine.scheduler.schedule()).chunks:
                most_blocks = max(most_blocks, *(len(chunk.blocks) for chunk in plan.chunks))
                for progress in engine.run(plan).progress:
                    index, job = progress.request_id, jobs[progress.request_id]
                    tokens[index].append(progress.token)
                    if len(job.prompt.token_ids) + len(tokens[index]) > len(features[index]):
                        engine.abort(index)
    assert engine.counters()["used_blocks"] == engine.counters()["embedding_tokens"] == 0
    return tokens, most_blocks


@pytest.mark.parametrize(("seed", "tuned"), list(itertools.product(range(2), (True, False))))
def test_tokens_are_transformers_however_the_audio_comes_and_through_preemption(
    tiny_voxtral, cpu_kernels, expected, seed, tuned
):
    stages = Stages(tiny_voxtral, cpu_kernels if tuned else ReferenceKernels())
    window_blocks = math.ceil((voxtral.WINDOW + 20) / stages.block_size) + 1
    engine = stages.engine(step_tokens=20, **({"blocks": window_blocks + 1} if seed else {}))
    tokens, most_blocks = listen(stages, engine, random.Random(seed))
    assert tokens == expected
    assert most_blocks <= window_blocks < len(tokens[0]) / stages.block_size
    assert bool(engine.scheduler.preemptions) == bool(seed)
