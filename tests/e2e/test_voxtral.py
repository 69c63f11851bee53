"""A small random Voxtral as four processes, with small pools and short segments."""

import contextlib
import itertools
import queue

import numpy as np
import openai
import pytest

from support import live, voxtral
from support.live import COMPLETED, events_until, session, slices, transcribe
from support.processes import Pods, eventually
from support.recordings import RATE, pcm, saved, warble
from triptych.client import AsyncClient
from triptych.core.kv_cache_spec import KVCacheSpec, cdiv

CLIP = warble(0, 12.01)
BY_HAND = {"format": {"type": "audio/pcm", "rate": RATE}, "turn_detection": None}


@pytest.fixture(scope="module")
def running_pods(tiny_voxtral, cpu_kernels):
    blocks = 2 * (cdiv(voxtral.WINDOW + 32, cpu_kernels.block_size) + 1)
    pool = blocks * cpu_kernels.block_bytes(KVCacheSpec(2, 2, 16))
    flags = {
        "decoder": ["--kv-cache-memory-bytes", pool, "--max-num-batched-tokens", 32],
        "encoder": ["--max-encoder-streams", 6],
        "tokenizer": ["--max-segment-seconds", 20],
    }
    with Pods(tiny_voxtral, **flags) as pods:
        yield pods.start_all()


@pytest.fixture(scope="module")
def oracle(tiny_voxtral):
    return voxtral.VoxtralOracle(tiny_voxtral)


def test_a_file_and_both_dialects_give_transformers_text_however_the_audio_is_sliced(pods, oracle):
    expected = oracle.text(CLIP)
    assert transcribe(pods, saved(CLIP, subtype="FLOAT")).text == expected
    with live.vllm_session(pods) as (send, events):
        for size in (333, 2560, 10**6):
            assert live.vllm_transcript(send, events, pcm(CLIP), size) == expected
    with session(pods, **BY_HAND) as connection:
        for piece in slices(pcm(CLIP), 9001):
            connection.input_audio_buffer.append(audio=piece)
        connection.input_audio_buffer.commit()
        assert events_until(connection, COMPLETED)[-1].transcript == expected


def test_text_comes_as_the_audio_does_and_a_waiting_stream_holds_up_no_other(pods, oracle):
    microphone, expected = (
        queue.Queue(),
        [token for token in oracle.tokens(CLIP) if token >= voxtral.CONTROLS],
    )
    with pods.client() as client:
        pieces, tokens = client.transcribe_live(iter(microphone.get, None), pause_detection=False), []
        microphone.put(pcm(CLIP[: 5 * RATE]))
        while len(tokens) < 30:
            tokens += next(pieces).token_ids
        assert transcribe(pods, saved(CLIP[:RATE], subtype="FLOAT")).text == oracle.text(CLIP[:RATE])
        microphone.put(pcm(CLIP[5 * RATE :]))
        microphone.put(None)
        assert tokens + [token for piece in pieces for token in piece.token_ids] == expected


def test_a_stream_that_stalls_or_hangs_up_lets_go_of_all_it_holds(pods):
    for hangs_up in (True, False):
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(session(pods, **BY_HAND))
            connection.input_audio_buffer.append(audio=slices(pcm(CLIP[:RATE]), 10**6)[0])
            eventually(lambda: pods.counters("decoder")["used_blocks"])
            if hangs_up:
                stack.close()
            eventually(
                lambda: pods.is_idle() and not pods.counters("encoder")["open_streams"], 5 if hangs_up else 30
            )


def test_a_long_file_goes_in_segments_and_has_times(pods, oracle):
    samples = np.concatenate([warble(1, 17), np.zeros(RATE, np.float32), warble(2, 9)])
    wav = saved(samples, subtype="FLOAT")
    answer = transcribe(pods, wav, response_format="verbose_json", timestamp_granularities=["word"])
    [_, cut] = sorted({segment.seek * RATE // 100 for segment in answer.segments})
    assert 17 * RATE < cut < 18 * RATE
    assert answer.text.replace(" ", "") == (oracle.text(samples[:cut]) + oracle.text(samples[cut:])).replace(
        " ", ""
    )
    assert "".join(segment.text for segment in answer.segments).lstrip() == answer.text
    assert all(one.start <= one.end <= other.start <= 27 for one, other in itertools.pairwise(answer.words))


async def test_memory_stays_flat_in_a_long_stream(pods):
    minute, sizes = pcm(warble(3, 60)), []

    async def microphone():
        for _ in range(10):
            yield minute

    async with AsyncClient(pods.address) as client:
        async for piece in client.transcribe_live(microphone(), pause_detection=False):
            if piece.position_seconds > 60 * len(sizes):
                sizes.append(sum(each.process.memory_info().rss for each in pods.commands.values()))
    assert piece.summary.duration_seconds == 600
    # The seven minutes between them are 27 MB of samples.
    assert sizes[-1] - sizes[2] < 12e6


def test_what_the_model_cannot_do_is_refused(pods):
    with pytest.raises(openai.BadRequestError, match="prompt: this model takes none"):
        transcribe(pods, saved(CLIP), prompt="Hello")
    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        pods.openai.audio.translations.create(model="model", file=saved(CLIP))


def test_a_crowd(pods):
    live.assert_a_crowd_gets_its_own_answers(pods, [saved(warble(each, each)) for each in (50, 1, 9, 25, 4)])
