"""Videos and documents through all four services, from the official client, gRPC and the command line."""

import json
import re

import openai
import pytest

from support import pdf_files, video_files
from support.chat_api import chat, file_part, user, video_part
from support.processes import run_triptych
from triptych.client import document, message, video
from triptych.internal.v1.stage_pb2 import GetMetricsRequest
from triptych.internal.v1.stage_pb2_grpc import StageServiceStub
from triptych.v1.content_pb2 import ChatOptions

THREE_FRAMES = {"video": {"num_frames": 3}}


def work_done(pods):
    """Returns the number of frames and pages that have been made, and of crops that have been encoded."""
    with pods.channel("tokenizer") as channel:
        metrics = StageServiceStub(channel).GetMetrics(GetMetricsRequest()).text.decode()
    counts = re.findall(r"^triptych_media_rasters_total\S* (.+)", metrics, re.MULTILINE)
    return sum(map(float, counts)), pods.counters("encoder")["encoded_sequences"]


def ask(pods, *arguments):
    result = run_triptych(
        "ask", "Why?", "--address", pods.grpc_address(), "--max-tokens=12", *map(str, arguments)
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_video_is_decoded_and_encoded_once_for_every_client(pods, tmp_path):
    path = tmp_path / "clip.mp4"
    path.write_bytes(video_files.counting(30))
    frames, crops = work_done(pods)
    messages = [user(video_part(path.read_bytes()), "Why?")]
    answer = (
        chat(pods, messages=messages, extra_body={"media_io_kwargs": THREE_FRAMES}).choices[0].message.content
    )
    assert work_done(pods) == (frames + 3, crops + 3)

    options = ChatOptions(media_io_kwargs=json.dumps(THREE_FRAMES))
    deltas = pods.client().generate(
        [message("user", video(path), "Why?")], chat=options, max_tokens=12, temperature=0
    )
    assert "".join(delta.text for delta in deltas) == answer
    assert ask(pods, "--video", path, "--num-frames=3").strip() == answer.strip()
    chat(
        pods,
        messages=[user("Text first", video_part(path.read_bytes()))],
        extra_body={"media_io_kwargs": THREE_FRAMES},
    )
    assert work_done(pods) == (frames + 3, crops + 3)


def test_a_document_is_rendered_and_encoded_once_for_every_client(pods, tmp_path):
    path = tmp_path / "a.pdf"
    path.write_bytes(pdf_files.of_texts("first", "second", "third"))
    pages, crops = work_done(pods)
    part = file_part(path.read_bytes(), filename="a.pdf", pages="2-3")
    answer = chat(pods, messages=[user(part, "Why?")]).choices[0].message.content
    messages = [message("user", document(path, pages="2-3", detail="low"), "Why?")]
    assert (
        "".join(delta.text for delta in pods.client().generate(messages, max_tokens=12, temperature=0))
        == answer
    )
    assert ask(pods, "--file", path, "--pages=2-3", "--detail=low").strip() == answer.strip()
    assert work_done(pods) == (pages + 2, crops + 2)


@pytest.mark.parametrize(
    ("make_part", "problem"),
    [
        (lambda: video_part(video_files.with_cover_art(0, is_marked=True)), "only sound"),
        (lambda: file_part(pdf_files.with_password()), "needs a password"),
        (lambda: file_part(b"PK\3\4 a spreadsheet"), "not a PDF or a TIFF"),
        (lambda: file_part(pdf_files.of_texts("one"), pages="2"), "the document's are 1 to 1"),
        (lambda: {"type": "file", "file": {"file_id": "file-1"}}, "no files are stored"),
    ],
)
def test_a_bad_file_gets_a_400_that_names_the_part(pods, make_part, problem):
    with pytest.raises(openai.BadRequestError, match=problem) as refusal:
        chat(pods, messages=[user("Look", make_part())])
    assert refusal.value.param.startswith("messages[0].content[1]")


@pytest.mark.slow
@pytest.mark.parametrize("is_grpc", [False, True])
def test_bench_sends_new_videos(pods, is_grpc):
    target = (
        ("--address", pods.grpc_address()) if is_grpc else ("--base-url", f"http://127.0.0.1:{pods.port}")
    )
    frames, _ = work_done(pods)
    flags = (
        "--num-prompts=3",
        "--distinct-videos=2",
        "--num-frames=2",
        "--video-seconds=1",
        "--output-len=2",
    )
    result = run_triptych("bench", "video", *target, *flags, "--model=model", "--json=-")
    assert json.loads(result.stdout)["failed"] == 0
    assert work_done(pods)[0] == frames + 4
