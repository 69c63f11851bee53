"""`triptych bench` against real servers."""

import json
import subprocess

import pytest

from support import recordings
from support.processes import TRIPTYCH, Serve, free_port


def bench(*arguments):
    return subprocess.run([TRIPTYCH, "bench", *map(str, arguments)], capture_output=True, text=True)


def target(server, protocol):
    return (
        ["--address", server.address]
        if protocol == "grpc"
        else ["--base-url", server.url, "--model", "model"]
    )


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
@pytest.mark.parametrize(
    ("flags", "tiles"),
    [
        (["text", "--request-rate", 100], 0),
        (["image", "--max-concurrency", 3, "--detail", "low"], 6),
        (["image", "--images-per-prompt", 2, "--distinct-images", 3, "--detail", "low"], 3),
    ],
)
def test_questions(pods, protocol, flags, tiles):
    before = pods.counters("encoder")["encoded_sequences"]
    result = bench(*flags, *target(pods, protocol), "--num-prompts", 6, "--output-len", 9, "--json", "-")
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["completed"]) == (0, 6)
    assert summary["output_tokens_per_s"] * summary["duration_s"] == pytest.approx(6 * 9)
    assert 0 < summary["first_token_ms"]["p50"] <= summary["request_ms"]["p50"]
    assert pods.counters("encoder")["encoded_sequences"] == before + tiles
    assert "6/6" in result.stderr


def test_speech_as_a_table_and_a_file(tiny_whisper, tmp_path):
    (wav := tmp_path / "a.wav").write_bytes(recordings.saved(recordings.tone(440, 2)))
    with Serve(tiny_whisper, "--served-model-name", "model", "--max-model-len", 20) as server:
        for protocol in ("rest", "grpc"):
            result = bench(
                "speech",
                "--audio",
                wav,
                *target(server, protocol),
                "--num-prompts",
                3,
                "--json",
                tmp_path / "out",
            )
            summary = json.loads((tmp_path / "out").read_text())
            assert summary["audio_s_per_s"] * summary["duration_s"] == pytest.approx(6)
            assert "Audio seconds a second" in result.stdout


def test_a_run_that_cannot_begin_leaves_an_earlier_result(tmp_path):
    (earlier := tmp_path / "result.json").write_text("{}")
    assert bench("text", "--address", f"127.0.0.1:{free_port()}", "--json", earlier).returncode == 1
    assert earlier.read_text() == "{}"


def test_failures_are_reported_with_their_cause(pods):
    for flags, problem in [
        (["text", *target(pods, "rest"), "--output-len", 9000, "--num-prompts", 2], "2 of 2 failed"),
        (["text", "--base-url", pods.url], "serves model, alias; choose with --model"),
        (["text", "--address", f"127.0.0.1:{free_port()}"], "cannot list the models"),
        (["speech"], "needs --audio FILE"),
        (["text", "--address", "50051"], "must be HOST:PORT"),
        (["image", "--image", __file__], "cannot read the media"),
    ]:
        result = bench(*flags)
        assert result.returncode
        assert problem in result.stderr
