"""Folders of pictures and recordings, and batch files, on a chat model and a speech model."""

import base64
import json

import pytest

from support import image_files, pdf_files
from support.models import SMOLVLM, WHISPER
from support.processes import run_triptych
from support.programs import run_example

pytestmark = pytest.mark.slow


def test_ask_captions_a_folder_and_redoes_only_what_failed(server, question, tmp_path):
    (tmp_path / "photos/more").mkdir(parents=True)
    (tmp_path / "photos/a.PNG").write_bytes(question.png)
    (tmp_path / "photos/more/b.png").write_bytes(b"damaged")
    (tmp_path / "photos/notes.txt").write_text("not a picture")
    flags = f"photos -o out.jsonl --detail low --max-tokens {question.max_tokens} --address {server.address}"
    first = run_triptych("ask", question.prompt, *flags.split(), cwd=tmp_path)
    assert (first.returncode, "notes.txt" in first.stderr) == (1, True)
    (tmp_path / "photos/more/b.png").write_bytes(image_files.circle("blue"))
    second = run_triptych("ask", question.prompt, *flags.split(), cwd=tmp_path)
    assert (second.returncode, "2 done, 1 of them in an earlier run" in second.stderr) == (0, True)
    red, blue = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (red["file"], red["text"]) == ("photos/a.PNG", question.answer.strip())
    assert "blue" in blue["text"]


def test_transcribe_subtitles_a_folder_and_keeps_existing_files(whisper, spoken, tmp_path):
    for name in ("e1.wav", "e2.wav", "e2.flac", "e3.wav"):
        (tmp_path / name).write_bytes(spoken)
    (tmp_path / "e3.srt").write_text("mine")
    (tmp_path / "e4.mp3").write_bytes(b"damaged")
    result = run_triptych(
        "transcribe", ".", "--format", "srt", "--address", whisper.grpc_address, cwd=tmp_path
    )
    assert (result.returncode, "e4.mp3: error" in result.stderr) == (1, True)
    expected = dict.fromkeys(
        ["e1.srt", "e2.wav.srt", "e2.flac.srt"], whisper.transcribe(spoken, response_format="srt")
    )
    assert {path.name: path.read_text() for path in tmp_path.glob("*.srt")} == expected | {"e3.srt": "mine"}


def test_run_batch_takes_each_dialect_and_transcription(server, spoken, transcript, tmp_path):
    messages = [{"role": "user", "content": "Hello"}]
    audio = {"model": WHISPER, "file_url": "data:audio/wav;base64," + base64.b64encode(spoken).decode()}
    words = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    requests = {
        "chat": ("/v1/chat/completions", {"model": SMOLVLM, "messages": messages, "max_tokens": 2}),
        "responses": ("/v1/responses", {"model": SMOLVLM, "input": "Hello", "max_output_tokens": 2}),
        "messages": ("/v1/messages", {"model": SMOLVLM, "messages": messages, "max_tokens": 2}),
        "text": ("/v1/audio/transcriptions", audio | {"response_format": "text"}),
        "words": ("/v1/audio/transcriptions", audio | words),
        "embeddings": ("/v1/embeddings", {"model": SMOLVLM, "input": "Hello"}),
    }
    lines = [
        json.dumps({"custom_id": name, "url": url, "body": body}) for name, (url, body) in requests.items()
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    result = run_triptych(
        "run-batch", "-i", tmp_path / "in.jsonl", "-o", "-", "--base-url", f"{server.url}/v1"
    )
    results = {each["custom_id"]: each for each in map(json.loads, result.stdout.splitlines())}
    assert "use /v1/chat/completions" in results.pop("embeddings")["error"]["message"]
    assert [each["response"]["status_code"] for each in results.values()] == [200] * 5
    assert results["text"]["response"]["body"] == {"text": transcript + "\n"}
    assert results["words"]["response"]["body"]["words"]


def test_the_pdf_example_gives_a_typed_object(server, tmp_path):
    (tmp_path / "invoice.pdf").write_bytes(pdf_files.of_texts("Customer: Acme. Total: 12.50 EUR"))
    output = run_example("pdf_fields.py", tmp_path / "invoice.pdf", "--base-url", f"{server.url}/v1")
    assert output.startswith("Invoice(customer=")
    assert "Acme" in output
