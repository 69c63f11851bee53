"""`triptych ask` and `triptych transcribe`."""

import pytest

from support.cues import parse_cues
from support.processes import free_port, run_triptych


@pytest.fixture
def wav_path(spoken, tmp_path):
    # The brackets would be taken as markup if the progress bar did not escape them.
    path = tmp_path / "[a].wav"
    path.write_bytes(spoken)
    return path


def test_ask_prints_the_answer(server, question, tmp_path):
    (tmp_path / "red.png").write_bytes(question.png)
    flags = f"--image red.png --detail low --max-tokens {question.max_tokens} --address {server.address}"
    result = run_triptych("ask", question.prompt, *flags.split(), cwd=tmp_path)
    assert result.stdout == question.answer.lstrip() + "\n"


def test_transcribe_prints_the_transcript(whisper, wav_path, transcript):
    result = run_triptych("transcribe", wav_path, "--address", whisper.grpc_address)
    assert result.stdout == transcript + "\n"


def test_transcribe_shows_progress_and_writes_subtitles(whisper, wav_path, spoken, tmp_path):
    arguments = [wav_path.name, "-o", "a.SRT", "--max-line-width", 20, "--address", whisper.grpc_address]
    result = run_triptych("transcribe", *arguments, cwd=tmp_path, env={"TTY_COMPATIBLE": "1"})
    assert result.returncode == 0
    assert result.stdout == ""
    assert "100%" in result.stderr
    assert wav_path.name in result.stderr
    subtitles = (tmp_path / "a.SRT").read_text()
    assert subtitles == whisper.transcribe(spoken, response_format="srt", extra_body={"max_line_width": 20})
    assert len(parse_cues(subtitles, max_line_width=20)) == 2


def test_transcribe_reports_a_wrong_address(server, wav_path):
    for address, problem in [
        (server.address, "does not take audio"),
        (f"127.0.0.1:{free_port()}", "no server answers"),
    ]:
        result = run_triptych("transcribe", wav_path, "--address", address)
        assert result.returncode == 1
        assert problem in result.stderr
