"""`triptych chat`, piped input, JSON output, and finding a model from the HTTP address."""

import contextlib
import json
import os
import pty
import subprocess

import pytest

from support import image_files
from support.models import SMOLVLM, WHISPER
from support.processes import TRIPTYCH, eventually, run_triptych


@pytest.fixture
def run(server, tmp_path):
    """Runs a command with the HTTP address of the ready line, and with bytes as its input."""

    def run_with_input(data, *arguments):
        (tmp_path / "stdin").write_bytes(data)
        with (tmp_path / "stdin").open() as stdin:
            return run_triptych(*arguments, "--address", f"{server.url}/v1", cwd=tmp_path, stdin=stdin)

    return run_with_input


def test_a_conversation_remembers_its_picture_and_outlives_a_bad_one(run, question, tmp_path):
    (tmp_path / "red one.png").write_bytes(question.png)
    (tmp_path / "bad.png").write_bytes(b"no picture")
    lines = [
        "/attach bad.png",
        "Hi",
        '/attach "red one.png"',
        question.prompt,
        "What color is it?",
        "/retry",
        "/new",
    ]
    result = run("\r\n".join(lines).encode(), "chat", "--detail=low", "--max-tokens=20", "-o", "chat.json")
    assert result.returncode == 1
    assert result.stderr.count("Error") == 1
    [[first, answer, _, last]] = json.loads((tmp_path / "chat.json").read_text())["earlier_conversations"]
    assert first["files"] == ["red one.png"]
    assert answer["content"] == question.answer.strip()
    assert "red" in last["content"].lower()


def test_a_piped_picture_and_a_piped_recording_give_json(run, question, spoken, transcript, tmp_path):
    run(question.png, "ask", question.prompt, "--image=-", "--detail=low", "--max-tokens=20", "-o", "a.json")
    answer = json.loads((tmp_path / "a.json").read_text())
    assert (answer["text"], answer["finish_reason"]) == (question.answer.strip(), "length")
    run(spoken, "transcribe", "-", "-o", "t.json")
    assert json.loads((tmp_path / "t.json").read_text())["text"] == transcript


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_is_the_question_or_follows_it(run, encoding):
    expected = run(b"", "ask", "Répète:\n\nthe fox", "--max-tokens=8").stdout
    assert run("the fox\r\n".encode(encoding), "ask", "Répète:", "-", "--max-tokens=8").stdout == expected
    assert run("Répète:\r\n\r\nthe fox".encode(encoding), "ask", "--max-tokens=8").stdout == expected


@pytest.mark.slow
def test_a_model_is_chosen_by_name(run):
    assert "does not hold conversations" in run(b"", "chat", "--model", WHISPER).stderr
    assert f"choose from {SMOLVLM}, {WHISPER}" in run(b"", "ask", "Hi", "--model", "other").stderr


@pytest.mark.slow
def test_many_answers_make_one_json_array_and_a_second_run_goes_on(run, tmp_path):
    (tmp_path / "in").mkdir()
    for color in ("red", "blue"):
        (tmp_path / f"in/{color}.png").write_bytes(image_files.circle(color))
        result = run(b"", "ask", "What?", "in", "--detail=low", "--max-tokens=2", "-o", "all.json")
    assert "1 of them in an earlier run" in result.stderr
    assert [each["file"] for each in json.loads((tmp_path / "all.json").read_text())] == [
        "in/red.png",
        "in/blue.png",
    ]
    (tmp_path / "mine.json").write_text('{"a": 1}')
    assert "mine.json is not a result" in run(b"", "ask", "What?", "in", "-o", "mine.json").stderr
    assert (tmp_path / "mine.json").read_text() == '{"a": 1}'
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_a_terminal_shows_progress_while_a_picture_is_encoded(server, tmp_path):
    (tmp_path / "a.png").write_bytes(image_files.noise(77))
    controller, terminal = pty.openpty()
    os.set_blocking(controller, False)
    shown = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(controller, 65536))
        return text in shown

    command = [
        TRIPTYCH,
        "chat",
        tmp_path / "a.png",
        "--detail=low",
        "--max-tokens=2",
        "--address",
        server.url,
    ]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as chat:
        os.write(controller, b"What is this?\n/exit\n")
        eventually(lambda: shows(b"Reading the attachments"))
    assert chat.returncode == 0
