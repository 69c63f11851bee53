"""`triptych bench` against real servers."""

import json

import pytest

from support import audio_files
from support.processes import Serve, free_port, run_triptych

WORKLOADS = {
    "text": "text --request-rate 100",
    "image": "image --max-concurrency 3 --detail low",
    "repeated images": "image --images-per-prompt 2 --distinct-images 3 --detail low",
}


def target_flags(server, protocol):
    if protocol == "grpc":
        return ["--address", server.address]
    return ["--base-url", server.url, "--model", "model"]


@pytest.mark.parametrize(
    ("protocol", "workload", "num_images"),
    [
        ("rest", "image", 6),
        ("grpc", "text", 0),
        pytest.param("rest", "text", 0, marks=pytest.mark.slow),
        pytest.param("grpc", "image", 6, marks=pytest.mark.slow),
        pytest.param("rest", "repeated images", 3, marks=pytest.mark.slow),
        pytest.param("grpc", "repeated images", 3, marks=pytest.mark.slow),
    ],
)
def test_chat_workload_reports_json(pods, protocol, workload, num_images):
    num_encoded = pods.counters("encoder")["encoded_sequences"]
    flags = f"{WORKLOADS[workload]} --num-prompts 6 --output-len 9 --json -"
    result = run_triptych("bench", *flags.split(), *target_flags(pods, protocol))

    assert result.returncode == 0
    assert "6/6" in result.stderr
    summary = json.loads(result.stdout)
    assert summary["completed"] == 6
    assert summary["output_tokens_per_s"] * summary["duration_s"] == pytest.approx(6 * 9)
    assert 0 < summary["first_token_ms"]["p50"] <= summary["request_ms"]["p50"]
    assert pods.counters("encoder")["encoded_sequences"] == num_encoded + num_images


@pytest.mark.slow
def test_the_busy_shares_follow_the_load(tiny_idefics3):
    with Serve(tiny_idefics3, "--served-model-name", "model") as server:
        flags = ["--num-prompts", 6, "--json", "-", *target_flags(server, "rest")]
        text, image = (json.loads(run_triptych("bench", load, *flags).stdout) for load in ("text", "image"))
    assert text["busy_share"].keys() == {"gateway", "tokenizer", "encoder", "decoder"}
    assert text["busy_share"]["encoder"] == text["encoders_per_decoder"] == 0
    shares = image["busy_share"]
    assert 0 < shares["encoder"] < 1
    assert image["encoders_per_decoder"] == pytest.approx(shares["encoder"] / shares["decoder"])


@pytest.mark.slow
def test_speech_workload_prints_a_table_and_writes_json(tiny_whisper, tmp_path):
    wav_path = tmp_path / "a.wav"
    wav_path.write_bytes(audio_files.saved(audio_files.tone(440, 2)))
    with Serve(tiny_whisper, "--served-model-name", "model", "--max-model-len", 20) as server:
        for protocol in ("rest", "grpc"):
            json_path = tmp_path / f"{protocol}.json"
            flags = ["--audio", wav_path, "--num-prompts", 3, "--json", json_path]
            result = run_triptych("bench", "speech", *flags, *target_flags(server, protocol))

            assert "Audio seconds a second" in result.stdout
            summary = json.loads(json_path.read_text())
            assert summary["audio_s_per_s"] * summary["duration_s"] == pytest.approx(3 * 2)


@pytest.mark.slow
def test_unreachable_server_is_reported_and_an_earlier_result_is_kept(tmp_path):
    json_path = tmp_path / "result.json"
    json_path.write_text("{}")
    result = run_triptych("bench", "text", "--address", f"127.0.0.1:{free_port()}", "--json", json_path)
    assert result.returncode == 1
    assert "cannot list the models" in result.stderr
    assert json_path.read_text() == "{}"


@pytest.mark.slow
def test_failures_are_reported_with_their_cause(pods):
    for flags, problem in [
        (["text", *target_flags(pods, "rest"), "--input-words", 9000, "--num-prompts", 2], "2 of 2 failed"),
        (["text", "--base-url", pods.url], "serves model, alias; choose with --model"),
        (["speech"], "needs --audio FILE"),
        (["text", "--address", "50051"], "must be HOST:PORT"),
        (["image", "--image", __file__], "cannot read the media"),
    ]:
        result = run_triptych("bench", *flags)
        assert result.returncode != 0
        assert problem in result.stderr
