"""/v1/chat/completions through the official client, with transformers as the oracle."""

import base64
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.chat_api import chat, chat_text, image_part, join_deltas, user
from support.models import SMOLVLM, WHISPER
from triptych.client import message


@pytest.fixture
def ask(server, question):
    """A function that sends the question about the red circle, with any further options."""

    def ask(**overrides):
        messages = [user(image_part(question.png), question.prompt)]
        request = {"model": SMOLVLM, "messages": messages, "max_tokens": question.max_tokens}
        return chat(server, **request | overrides)

    return ask


@pytest.fixture
def audio_messages(spoken):
    input_audio = {"data": base64.b64encode(spoken).decode(), "format": "wav"}
    return [user("Write this down", {"type": "input_audio", "input_audio": input_audio})]


def test_answer_about_an_image_matches_transformers_whole_and_streamed(ask, question):
    completion = ask()
    assert completion.choices[0].message.content == question.answer
    assert completion.choices[0].finish_reason == "length"

    *chunks, usage_chunk = ask(stream=True, stream_options={"include_usage": True})
    assert join_deltas(chunks) == question.answer
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert usage_chunk.choices == []
    assert usage_chunk.usage.completion_tokens == question.max_tokens
    assert usage_chunk.usage.prompt_tokens == completion.usage.prompt_tokens
    assert usage_chunk.usage.prompt_tokens_details.cached_tokens >= 64


def test_stream_has_no_usage_chunk_unless_asked(ask):
    assert all(chunk.choices for chunk in ask(stream=True, max_tokens=2))


def test_stop_string_that_spans_tokens(ask, question):
    expected = question.answer[:15]
    stop = question.answer[15:27]
    choice = ask(stop=stop).choices[0]
    assert choice.message.content == expected
    assert choice.finish_reason == "stop"
    assert join_deltas(ask(stop=[stop], stream=True)) == expected


def test_text_answer_matches_transformers_and_ends_at_eos_unless_ignored(server, smolvlm_oracle):
    prompt = "What is the capital of France?"
    request = {"model": SMOLVLM, "messages": [{"role": "user", "content": prompt}], "max_tokens": 30}
    choice = chat(server, **request).choices[0]
    assert choice.message.content == smolvlm_oracle.text([message("user", prompt)], 30)
    assert choice.finish_reason == "stop"
    assert chat(server, **request, extra_body={"ignore_eos": True}).usage.completion_tokens == 30


def test_seed_decides_a_sampled_answer(server):
    def sample(seed):
        return chat_text(server, model=SMOLVLM, temperature=1.5, seed=seed)

    assert sample(1) == sample(1) != sample(2)


def test_concurrent_chat_speech_and_invalid_requests_get_their_own_answers(
    ask, question, whisper, spoken, transcript
):
    def send_chat():
        completion = ask(extra_body={"cache_salt": "mixed"})
        assert completion.choices[0].message.content == question.answer

    def send_invalid_image():
        with pytest.raises(openai.BadRequestError):
            ask(messages=[user(image_part(b"not an image"), question.prompt)])

    def send_transcription():
        assert whisper.transcribe(spoken).text == transcript

    with ThreadPoolExecutor(9) as pool:
        futures = [pool.submit(send) for send in [send_chat, send_invalid_image, send_transcription] * 3]
    for future in futures:
        future.result()


def test_speech_model_transcribes_audio_in_a_chat(server, audio_messages, transcript):
    request = {"model": WHISPER, "messages": audio_messages}
    assert server.openai.chat.completions.create(**request).choices[0].message.content == transcript
    assert join_deltas(server.openai.chat.completions.create(**request, stream=True)) == transcript


def test_speech_model_rejects_a_chat_without_audio(server):
    with pytest.raises(openai.BadRequestError, match="needs a recording"):
        server.openai.chat.completions.create(model=WHISPER, messages=[user("Hello")])


def test_vision_model_rejects_audio(server, audio_messages, spoken):
    with pytest.raises(openai.BadRequestError, match=r"content\[1\]: this model does not take recordings"):
        server.openai.chat.completions.create(model=SMOLVLM, messages=audio_messages)
    with pytest.raises(openai.BadRequestError, match="does not take audio"):
        server.openai.audio.transcriptions.create(model=SMOLVLM, file=("a.wav", spoken))
