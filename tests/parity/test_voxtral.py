"""Voxtral Realtime against transformers, on small random weights."""

import itertools
import math
import random

import pytest

from support import audio_files, voxtral
from support.in_process import Stages
from triptych.decoder.scheduling.request import EngineRequest
from triptych.kernels.reference import ReferenceKernels

CLIPS = [audio_files.warble(seed, seconds) for seed, seconds in enumerate((20.03, 14, 0.5))]


@pytest.fixture(scope="module")
def expected(tiny_voxtral):
    tokens = list(map(voxtral.VoxtralOracle(tiny_voxtral).tokens, CLIPS))
    assert len(set(tokens[0])) > 20
    assert tokens[0][:100] != tokens[1][:100]
    return tokens


def transcribe_clips(stages, engine, rng):
    """Runs all clips at once, their audio arriving in random slices. Returns tokens and peak blocks."""
    requests, features = zip(*map(stages.tokenizer.streaming_transcription, CLIPS), strict=True)
    unsent = [list(steps) for steps in features]
    tokens = [[] for _ in requests]
    max_blocks = 0
    stages.encoder.open_streams(len(requests))
    for index, request in enumerate(requests):
        engine.add_request(EngineRequest(index, request.prompt, request.sampling))
    assert list(engine.scheduler.schedule().spans_to_fetch) == [0, 1, 2]

    while engine.scheduler.requests:
        arriving = {}
        for index, steps in enumerate(unsent):
            if next_steps := steps[: rng.randrange(8)]:
                arriving[index] = next_steps
                del steps[: len(next_steps)]
        if arriving:
            for index, embeddings in stages.encoder.encode_streams(arriving).items():
                engine.add_embeddings(index, 0, embeddings)
        for _ in range(rng.randrange(6)):
            step = engine.scheduler.schedule()
            if not step.scheduled:
                continue
            max_blocks = max(max_blocks, *(len(chunk.block_tables[0].block_ids) for chunk in step.scheduled))
            for output in engine.execute(step).outputs:
                index = output.request_id
                tokens[index] += output.token_ids
                if len(requests[index].prompt.token_ids) + len(tokens[index]) > len(features[index]):
                    engine.abort_request(index)
    assert engine.counters()["used_blocks"] == engine.counters()["embedding_tokens"] == 0
    return tokens, max_blocks


@pytest.mark.parametrize(("seed", "tuned"), list(itertools.product(range(2), (True, False))))
def test_tokens_are_transformers_however_the_audio_comes_and_through_preemption(
    tiny_voxtral, cpu_kernels, expected, seed, tuned
):
    stages = Stages(tiny_voxtral, cpu_kernels if tuned else ReferenceKernels())
    window_blocks = math.ceil((voxtral.SLIDING_WINDOW + 20) / stages.block_size) + 1
    engine = stages.engine(max_num_batched_tokens=20, **({"num_blocks": window_blocks + 1} if seed else {}))
    tokens, max_blocks = transcribe_clips(stages, engine, random.Random(seed))
    assert tokens == expected
    assert max_blocks <= window_blocks < len(tokens[0]) / stages.block_size
    assert bool(engine.scheduler.num_preemptions) == bool(seed)
