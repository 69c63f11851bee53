"""Qwen3-ASR as a server: the speech API on weights that hear tones, and parity on random ones."""

import base64
import re

import openai
import pytest
import torch

from support import qwen3_asr
from support.audio_api import TRANSCRIPTION_COMPLETED, AudioApi, append_audio, receive_until
from support.audio_files import RATE, encoded, joined, pcm, saved, warble
from support.chat_api import audio_part, chat, chat_text, join_deltas, user
from support.processes import Serve, run_triptych
from support.qwen3_asr import HOTWORD, sound
from triptych.client import audio, message

pytestmark = pytest.mark.slow

WEATHER = "Today is sunny, and warm."
CHINESE = "你好世界。"
WEATHER_FILE = saved(sound("weather"))
# A clip of 30 s ends in the second pause, and those of 10 s in both.
MIXED = joined(0.5, sound("weather", 8), 1, sound("weather", 8), 1, sound("chinese", 14))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = qwen3_asr.save_listening(tmp_path_factory.mktemp("listening"))
    flags = ["--served-model-name=model", "--limit-mm-per-prompt.audio=2", "--kv-cache-memory-bytes=16MiB"]
    # vLLM needs this for its realtime route.
    flags.append('--hf-overrides={"architectures": ["Qwen3ASRRealtimeGeneration"]}')
    with Serve(folder, *flags) as server:
        yield server


@pytest.fixture
def api(server):
    yield AudioApi(server)
    server.assert_left_clean()


def test_text_formats_and_streaming(api):
    assert api.transcribe(WEATHER_FILE).text == WEATHER
    assert api.transcribe(encoded(sound("chinese"), "mp4", "aac"), response_format="text") == CHINESE + "\n"
    *deltas, done = api.transcribe(saved(MIXED), stream=True)
    assert [each.delta for each in deltas] == [WEATHER, CHINESE]
    assert done.text == WEATHER + CHINESE


def test_segments_have_the_times_of_their_sound_and_their_own_languages(api):
    result = api.transcribe(saved(MIXED), response_format="verbose_json", timestamp_granularities=["word"])
    assert (result.language, result.duration) == ("english", 32.5)
    assert result.text == f"{WEATHER} {WEATHER}" + CHINESE * (len(result.segments) - 2)
    assert [each.language for each in result.segments[:3]] == ["english", "english", "chinese"]
    times = [time for each in result.segments[:2] for time in (each.start, each.end)]
    assert times == pytest.approx([0.5, 8.5, 9.5, 17.5], abs=0.1)
    assert [each.word for each in result.words[:5]] == WEATHER.split()
    word_times = [time for each in result.words for time in (each.start, each.end)]
    assert word_times == sorted(word_times)


def test_subtitles_over_rest_and_from_the_command_line(api, tmp_path):
    data = saved(joined(1, sound("weather", 3)))
    subtitles = api.transcribe(data, response_format="srt")
    assert subtitles == f"1\n00:00:01,000 --> 00:00:04,000\n{WEATHER}\n\n"
    (tmp_path / "in.wav").write_bytes(data)
    run_triptych("transcribe", "in.wav", "-o", "out.vtt", "--address", api.grpc_address, cwd=tmp_path)
    assert (tmp_path / "out.vtt").read_text() == api.transcribe(data, response_format="vtt")
    answer = run_triptych("ask", "Write it", "--audio", "in.wav", "--address", api.grpc_address, cwd=tmp_path)
    assert answer.stdout == f"language English<asr_text>{WEATHER}\n"


def test_a_given_language_and_a_context_reach_the_model(api):
    result = api.transcribe(WEATHER_FILE, language="de", response_format="verbose_json")
    assert (result.language, result.text) == ("german", WEATHER)
    name = saved(sound("name"))
    assert api.transcribe(name).text == "Meet triptick!"
    assert api.transcribe(name, prompt=f"Names:{HOTWORD}").text == f"Meet{HOTWORD}!"


def test_no_speech_gives_no_text(api):
    music = saved(sound("music"))
    assert chat_text(api.server, messages=[user(audio_part(music))]) == "language None<asr_text>"
    for data in (music, saved(joined(3.0)), saved(joined(0.001))):
        result = api.transcribe(data, response_format="verbose_json")
        assert (result.text, result.segments) == ("", [])


def test_loops_end(api):
    assert api.transcribe(saved(sound("loop"))).text == "Again over"
    [segment] = api.transcribe(saved(sound("stutter")), response_format="verbose_json").segments
    assert re.fullmatch(" Sing( la)+ now", segment.text)
    assert segment.temperature > 0


def test_what_the_model_cannot_do_is_refused(api):
    with pytest.raises(openai.BadRequestError, match="it cannot translate"):
        api.translate(WEATHER_FILE)
    with pytest.raises(openai.BadRequestError, match="language: 'cy' is not one of this model's languages"):
        api.transcribe(WEATHER_FILE, language="welsh")
    with pytest.raises(openai.BadRequestError, match="so they need a recording"):
        chat(api.server)
    with pytest.raises(
        openai.BadRequestError, match="they have 3 recordings; --limit-mm-per-prompt allows 2"
    ):
        chat(api.server, messages=[user(*[audio_part(WEATHER_FILE)] * 3)])


def test_both_realtime_dialects_and_live_grpc(api):
    samples = joined(0.5, sound("weather"), 1, sound("name"), 1)
    texts = [WEATHER, "Meet triptick!"]
    with api.openai_session(format={"type": "audio/pcm", "rate": 24000}) as connection:
        append_audio(connection, pcm(samples, 24000))
        events = receive_until(connection, TRANSCRIPTION_COMPLETED, count=2)
    assert [each.transcript for each in events if each.type == TRANSCRIPTION_COMPLETED] == texts
    assert [each.delta for each in events if each.type.endswith(".delta")] == texts
    with api.vllm_session() as session:
        assert session.transcribe(pcm(samples)) == " ".join(texts)
    with api.grpc_client() as client:
        responses = list(client.transcribe_live([pcm(sound("chinese"))], sample_rate=RATE))
    assert ("".join(each.text for each in responses), responses[-1].summary.language) == (CHINESE, "zh")


def test_chat_gives_the_models_own_answer_for_either_kind_of_part(api):
    expected = f"language English<asr_text>{WEATHER}"
    url = "data:audio/ogg;base64," + base64.b64encode(encoded(sound("weather"), "ogg", "libopus")).decode()
    for part in (audio_part(WEATHER_FILE), {"type": "audio_url", "audio_url": {"url": url}}):
        assert join_deltas(chat(api.server, messages=[user(part, "Transcribe it.")], stream=True)) == expected


def test_two_ranks_in_small_chunks_match_transformers_and_use_both_caches(tmp_path):
    oracle = qwen3_asr.Qwen3AsrOracle(tmp_path)
    clips = [warble(0, 9.375), warble(1, 1.5)]
    turn = message("user", *(audio(saved(clip)) for clip in clips))
    flags = ["-tp=2", "--max-num-batched-tokens=23", "--max-num-seqs=4", "--kv-cache-memory-bytes=16MiB"]
    with Serve(oracle.authors_folder, *flags) as server, server.client() as client:
        options = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "skip_special_tokens": False}
        first, second = [list(client.generate([turn], **options)) for _ in range(2)]
        assert client.encode(audio(saved(clips[0]))).cache_hit
    assert first[-1].usage.cached_tokens < 64 < second[-1].usage.cached_tokens
    for responses in (first, second):
        token_ids = [token_id for each in responses for token_id in each.token_ids]
        expected, prompt = oracle.logprobs(clips, token_ids)
        assert (token_ids, responses[-1].usage.prompt_tokens) == (expected.argmax(1).tolist(), len(prompt))
        logprobs = torch.tensor([token.chosen.logprob for each in responses for token in each.logprobs])
        torch.testing.assert_close(logprobs, expected.amax(1), atol=1e-3, rtol=0)
