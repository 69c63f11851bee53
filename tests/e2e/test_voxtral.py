"""Streaming transcription with a small random Voxtral, as four processes with a small KV cache."""

import base64
import itertools
import queue

import numpy as np
import openai
import pytest

from support import voxtral
from support.audio_api import (
    TRANSCRIPTION_COMPLETED,
    AudioApi,
    append_audio,
    assert_concurrent_transcriptions_match_sequential,
    receive_until,
)
from support.audio_files import RATE, pcm, saved, warble
from support.chat_api import chat, user
from support.processes import Pods, eventually
from triptych.client import AsyncClient
from triptych.core.kv_cache_spec import KVCacheSpec, cdiv

SAMPLES = warble(0, seconds=12.01)
MANUAL_COMMIT = {"format": {"type": "audio/pcm", "rate": RATE}, "turn_detection": None}
MAX_NUM_BATCHED_TOKENS = 32


@pytest.fixture(scope="module")
def voxtral_pods(tiny_voxtral, cpu_kernels):
    # Two streams fit, each with its sliding window and one step's tokens.
    blocks_per_stream = cdiv(voxtral.SLIDING_WINDOW + MAX_NUM_BATCHED_TOKENS, cpu_kernels.block_size) + 1
    block_bytes = cpu_kernels.block_bytes(KVCacheSpec(num_layers=2, num_kv_heads=2, head_size=16))
    decoder_flags = [
        f"--kv-cache-memory-bytes={2 * blocks_per_stream * block_bytes}",
        f"--max-num-batched-tokens={MAX_NUM_BATCHED_TOKENS}",
    ]
    encoder_flags = ["--max-encoder-streams=6"]
    tokenizer_flags = ["--max-segment-seconds=20", "--max-audio-bytes=8MiB"]
    with Pods(tiny_voxtral, decoder=decoder_flags, encoder=encoder_flags, tokenizer=tokenizer_flags) as pods:
        yield pods.start_all()


@pytest.fixture
def api(voxtral_pods):
    yield AudioApi(voxtral_pods)
    voxtral_pods.assert_left_clean()


@pytest.fixture(scope="module")
def oracle(tiny_voxtral):
    return voxtral.VoxtralOracle(tiny_voxtral)


@pytest.fixture(scope="module")
def expected_text(oracle):
    return oracle.text(SAMPLES)


def float_wav(samples):
    return saved(samples, subtype="FLOAT")


def holds_no_stream(server):
    return server.is_idle() and not server.counters("encoder")["open_streams"]


def test_file_matches_transformers(api, expected_text):
    assert api.transcribe(float_wav(SAMPLES)).text == expected_text


def test_vllm_protocol_matches_transformers_for_any_chunk_size(api, expected_text):
    with api.vllm_session() as session:
        for chunk_bytes in (333, 2560, 10**6):
            assert session.transcribe(pcm(SAMPLES), chunk_bytes) == expected_text


def test_openai_protocol_matches_transformers(api, expected_text):
    with api.openai_session(**MANUAL_COMMIT) as connection:
        append_audio(connection, pcm(SAMPLES), chunk_bytes=9001)
        connection.input_audio_buffer.commit()
        *_, completed = receive_until(connection, TRANSCRIPTION_COMPLETED)
    assert completed.transcript == expected_text


def test_text_arrives_with_the_audio_and_a_waiting_stream_blocks_no_other(api, oracle):
    # The oracle runs first, so that the live stream never waits long enough to count as stalled.
    other_samples = SAMPLES[:RATE]
    other_text = oracle.text(other_samples)
    microphone = queue.Queue()
    token_ids = []
    with api.grpc_client() as client:
        chunks = client.transcribe_live(iter(microphone.get, None), pause_detection=False)
        microphone.put(pcm(SAMPLES[: 5 * RATE]))
        while len(token_ids) < 30:
            token_ids += next(chunks).token_ids

        assert api.transcribe(float_wav(other_samples)).text == other_text

        microphone.put(pcm(SAMPLES[5 * RATE :]))
        microphone.put(None)
        for chunk in chunks:
            token_ids += chunk.token_ids
    assert token_ids == [
        token_id for token_id in oracle.tokens(SAMPLES) if token_id >= voxtral.NUM_SPECIAL_TOKENS
    ]


def test_disconnected_stream_frees_all_that_it_holds(api):
    with api.openai_session(**MANUAL_COMMIT) as connection:
        append_audio(connection, pcm(SAMPLES[:RATE]))
        eventually(lambda: api.server.counters("decoder")["used_blocks"])
    # This is sooner than the 10 s after which a stalled stream is freed anyway.
    eventually(lambda: holds_no_stream(api.server), 5)


@pytest.mark.slow
def test_stalled_stream_frees_all_that_it_holds(api):
    with api.openai_session(**MANUAL_COMMIT) as connection:
        append_audio(connection, pcm(SAMPLES[:RATE]))
        eventually(lambda: api.server.counters("decoder")["used_blocks"])
        eventually(lambda: holds_no_stream(api.server), 30)


@pytest.mark.slow
def test_long_file_is_cut_into_segments_at_a_pause_and_has_timestamps(api, oracle):
    pause = np.zeros(RATE, np.float32)
    samples = np.concatenate([warble(1, seconds=17), pause, warble(2, seconds=9)])
    result = api.transcribe(
        float_wav(samples), response_format="verbose_json", timestamp_granularities=["word"]
    )

    # `seek` counts hundredths of a second.
    [_, cut] = sorted({segment.seek * RATE // 100 for segment in result.segments})
    assert 17 * RATE < cut < 18 * RATE
    expected = oracle.text(samples[:cut]) + oracle.text(samples[cut:])
    assert result.text.replace(" ", "") == expected.replace(" ", "")
    assert "".join(segment.text for segment in result.segments).lstrip() == result.text
    for word, next_word in itertools.pairwise(result.words):
        assert word.start <= word.end <= next_word.start <= 27


@pytest.mark.slow
async def test_memory_stays_flat_in_a_long_stream(api):
    one_minute = pcm(warble(3, seconds=60))

    async def microphone():
        for _ in range(10):
            yield one_minute

    rss_by_minute = []
    async with AsyncClient(api.grpc_address) as client:
        async for chunk in client.transcribe_live(microphone(), pause_detection=False):
            if chunk.position_seconds > 60 * len(rss_by_minute):
                rss_by_minute.append(api.server.rss_bytes("gateway", "tokenizer", "encoder", "decoder"))
    assert chunk.summary.duration_seconds == 600
    # The seven minutes between these two readings are 27 MB of samples.
    assert rss_by_minute[-1] - rss_by_minute[2] < 12e6


def test_prompt_and_translation_are_rejected(api):
    with pytest.raises(openai.BadRequestError, match="prompt: this model takes none"):
        api.transcribe(saved(SAMPLES), prompt="Hello")
    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        api.translate(saved(SAMPLES))


def test_tokenizer_rejects_a_file_over_max_audio_bytes(api):
    with pytest.raises(openai.APIStatusError, match=r"413.*--max-audio-bytes"):
        api.transcribe(bytes(9 << 20))


@pytest.mark.slow
def test_concurrent_transcriptions_match_sequential_ones_despite_preemption(api):
    files = [saved(warble(seconds, seconds=seconds)) for seconds in (50, 1, 9, 25, 4)]
    assert_concurrent_transcriptions_match_sequential(api, files)


def test_max_tokens_in_chat_is_a_ceiling(voxtral_pods, expected_text):
    audio = {"type": "input_audio", "input_audio": {"data": base64.b64encode(float_wav(SAMPLES)).decode()}}
    [choice] = chat(voxtral_pods, messages=[user(audio)], max_tokens=2**40).choices
    assert choice.finish_reason == "stop"
    assert choice.message.content.strip() == expected_text.strip()
