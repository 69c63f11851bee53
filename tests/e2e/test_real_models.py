"""`triptych serve` on real weights, as its users call it."""

import base64
import functools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import openai
import pytest
import torch

from support import pictures, recordings
from support.collector import Collector
from support.models import SMOLLM, SMOLVLM, WHISPER, folder_of
from support.oracle import ChatOracle, SpeechOracle
from support.processes import TRIPTYCH, Serve, eventually, image_part, user
from support.programs import require_program
from triptych.client import AsyncClient, audio, image, message

RED, QUESTION = pictures.circle("red"), "Describe this image in detail."
ABOUT_RED = [message("user", image(RED, detail="low"), QUESTION)]


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(collector):
    flags = "--otlp-traces-endpoint", f"grpc://{collector.address}", "--kv-cache-memory-bytes", "256MiB"
    with Serve(SMOLVLM, WHISPER, SMOLLM, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "100"}) as server:
        yield server


@pytest.fixture(scope="module")
def true_answer():
    text = ChatOracle(folder_of(SMOLVLM)).text(ABOUT_RED, 20)
    assert "red" in text
    return text


@pytest.fixture(scope="module")
def true_transcript(spoken):
    text = SpeechOracle(folder_of(WHISPER)).text(spoken, "en")
    assert "park" in text
    return text


def ask(server, picture=RED, **options):
    options = {"temperature": 0, "max_tokens": 20} | options
    return server.openai.chat.completions.create(
        model=SMOLVLM, messages=[user(image_part(picture), QUESTION)], **options
    )


def transcribe(server, wav, **options):
    return server.openai.audio.transcriptions.create(model=WHISPER, file=("a.wav", wav), **options)


def test_the_start_names_its_phases_and_ends_with_the_addresses(server):
    for _ in range(3):
        assert server.is_healthy()
    *phases, last = server.output.splitlines()
    for phase in (
        "finding",
        "loading the tower",
        "loading the language model",
        "loading the tokenizer",
        "warm-up request",
    ):
        assert any(phase in line for line in phases)
    assert last.startswith(f"Ready: OpenAI API at {server.url}/v1, gRPC at {server.address} ({SMOLVLM})")


def test_models_and_version(server):
    assert [model.id for model in server.openai.models.list()] == [SMOLVLM, WHISPER, SMOLLM]
    assert server.openai.models.retrieve(WHISPER).max_model_len == 448
    assert server.http.get("/version").json() == {"version": version("triptych")}


def test_a_picture_gets_the_true_answer_whole_and_streamed(server, true_answer):
    whole = ask(server)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (true_answer, "length")
    *chunks, last = ask(server, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == true_answer
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens, last.usage.prompt_tokens) == (
        [],
        20,
        whole.usage.prompt_tokens,
    )
    assert last.usage.prompt_tokens_details.cached_tokens >= 64
    assert all(chunk.choices for chunk in ask(server, stream=True, max_tokens=2))


def test_a_stop_string_that_spans_tokens(server, true_answer):
    stop = true_answer[15:27]
    whole = ask(server, stop=stop).choices[0]
    assert (whole.message.content, whole.finish_reason) == (true_answer[:15], "stop")
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in ask(server, stop=[stop], stream=True))
        == true_answer[:15]
    )


def test_text_ends_at_the_end_token_unless_told_not_to(server):
    def complete(**options):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        return server.openai.chat.completions.create(
            model=SMOLLM, messages=messages, max_completion_tokens=60, **options
        )

    ended = complete(temperature=0).choices[0]
    expected = ChatOracle(folder_of(SMOLLM)).text([message("user", "What is the capital of France?")], 60)
    assert (ended.message.content, ended.finish_reason) == (expected, "stop")
    assert complete(temperature=0, extra_body={"ignore_eos": True}).usage.completion_tokens == 60
    first, again, other = (
        complete(temperature=1.5, seed=seed).choices[0].message.content for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_recording_gets_the_true_transcript(server, spoken, true_transcript):
    assert (
        transcribe(server, spoken, language="en").text == transcribe(server, spoken).text == true_transcript
    )
    assert transcribe(server, spoken, response_format="text") == true_transcript + "\n"
    assert transcribe(server, recordings.saved(np.zeros(80_000))).text == ""


def test_mixed_requests_at_once_get_their_own_answers(server, spoken, true_answer, true_transcript):
    def bad():
        with pytest.raises(openai.BadRequestError):
            ask(server, b"not a picture")

    def chat():
        return ask(server, extra_body={"cache_salt": "mixed"}).choices[0].message.content

    with ThreadPoolExecutor(9) as pool:
        results = list(
            pool.map(lambda call: call(), [chat, bad, lambda: transcribe(server, spoken).text] * 3)
        )
    assert results == [true_answer, None, true_transcript] * 3


def test_a_recording_in_a_chat_goes_to_a_model_that_hears(server, spoken, true_transcript):
    part = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(spoken).decode(), "format": "wav"},
    }
    ask = functools.partial(server.openai.chat.completions.create, messages=[user("Write this down", part)])
    assert ask(model=WHISPER).choices[0].message.content == true_transcript
    chunks = ask(model=WHISPER, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == true_transcript
    with pytest.raises(openai.BadRequestError, match=r"content\[1\]: this model does not take recordings"):
        ask(model=SMOLVLM)


def test_a_model_is_asked_only_what_it_can_do(server, spoken):
    with pytest.raises(openai.BadRequestError, match="needs a recording"):
        server.openai.chat.completions.create(model=WHISPER, messages=[user("Hello")])
    with pytest.raises(openai.BadRequestError, match="does not take pictures"):
        server.openai.chat.completions.create(model=SMOLLM, messages=[user(image_part(RED))])
    with pytest.raises(openai.BadRequestError, match="does not take audio"):
        server.openai.audio.transcriptions.create(model=SMOLVLM, file=("a.wav", spoken))


def test_the_clients_agree(server, spoken, true_answer, true_transcript):
    with server.client() as seeing, server.client(1) as hearing:
        pieces = list(seeing.generate(ABOUT_RED, temperature=0, max_tokens=20))
        assert "".join(piece.text for piece in pieces) == true_answer
        assert seeing.detokenize([token for piece in pieces for token in piece.token_ids]) == true_answer
        assert len(seeing.tokenize(ABOUT_RED)) == pieces[-1].usage.prompt_tokens
        pieces = list(hearing.transcribe(audio(spoken)))
        assert ("".join(piece.text for piece in pieces), pieces[-1].summary.language) == (
            true_transcript,
            "en",
        )


async def test_the_async_client_agrees(server, spoken, true_answer, true_transcript):
    async with (
        AsyncClient(server.address) as seeing,
        AsyncClient(f"127.0.0.1:{server.grpc_port + 1}") as hearing,
    ):
        assert (
            "".join([piece.text async for piece in seeing.generate(ABOUT_RED, temperature=0, max_tokens=20)])
            == true_answer
        )
        assert "".join([piece.text async for piece in hearing.transcribe(audio(spoken))]) == true_transcript
        assert (await seeing.encode(image(RED, detail="low"))).shape == (64, 576)
        assert await seeing.detokenize(await seeing.tokenize("a <image>")) == "a <image>"
        assert (await hearing.get_model()).name == WHISPER


def test_a_recordings_embeddings_are_transformers_and_are_cached(server):
    wav = recordings.saved(recordings.tone(523))
    with server.client(1) as client:
        first, second = client.encode(audio(wav)), client.encode(audio(wav))
    assert (first.shape, first.dtype, first.cache_hit, second.cache_hit) == (
        (1500, 512),
        "float32",
        False,
        True,
    )
    assert (first.key, first.data) == (second.key, second.data)
    embeddings = torch.frombuffer(bytearray(first.data), dtype=torch.float32).view(first.shape)
    expected = SpeechOracle(folder_of(WHISPER)).embeddings(wav)
    assert (embeddings - expected).norm() / expected.norm() < 1e-4


def test_the_command_line_tools(server, tmp_path, spoken, true_answer, true_transcript):
    def run(*arguments, port):
        command = [TRIPTYCH, *arguments, "--address", f"127.0.0.1:{port}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "a.wav").write_bytes(spoken)
    asking = "ask", QUESTION, "--image", "red.png", "--detail", "low", "--max-tokens", "20"
    assert run(*asking, port=server.grpc_port).stdout == true_answer.lstrip() + "\n"
    assert run("transcribe", "a.wav", port=server.grpc_port + 1).stdout == true_transcript + "\n"
    for port, problem in [
        (server.grpc_port, "does not take audio"),
        (server.grpc_port + 3, "no server answers"),
    ]:
        result = run("transcribe", "a.wav", port=port)
        assert result.returncode == 1
        assert problem in result.stderr


def test_grpcurl_needs_only_reflection(server):
    request = {"messages": [{"role": "user", "content": [{"text": "Hello"}]}], "sampling": {"max_tokens": 1}}
    command = [require_program("grpcurl"), "-plaintext", "-d", json.dumps(request), server.address]
    output = subprocess.check_output([*command, "triptych.v1.InferenceService/Generate"])
    assert json.loads(output)["usage"]["completion_tokens"] == 1


def test_one_request_is_one_trace_across_four_processes(server, collector):
    trace_id = "ab" * 16
    ask(
        server,
        pictures.circle("purple"),
        stream=False,
        extra_headers={"traceparent": f"00-{trace_id}-{'cd' * 8}-01"},
    )

    def arrived():
        trace = collector.whole_trace("POST /v1/chat/completions")
        return trace and trace[0][1].trace_id.hex() == trace_id and trace

    trace = eventually(arrived)
    service_of = {span.span_id: name for name, span in trace}
    callers = {
        name: service_of.get(span.parent_span_id)
        for name, span in trace
        if span.kind == span.SPAN_KIND_SERVER
    }
    assert callers == {
        "triptych-gateway": None,
        "triptych-tokenizer": "triptych-gateway",
        "triptych-encoder": "triptych-tokenizer",
        "triptych-decoder": "triptych-tokenizer",
    }
    assert not any("health" in span.name.lower() or "GetStatus" in span.name for _, span in collector.spans)
