"""Conversations, their attachments and timings, and the code that repeats them."""

import json
import re

import pytest
from playwright.sync_api import expect

from support import image_files, pdf_files, video_files
from support.pages import click, run_snippet, say, send_file

pytestmark = pytest.mark.slow

HOSTILE_NAME = """<img src=x onerror=alert(1)> $(touch x) `it's` "a".png"""


def answer(page, index):
    turn = page.locator(".turn").nth(index)
    expect(turn.locator(".timings")).to_be_visible()
    return turn.locator(".answer").inner_text()


def test_a_second_question_about_the_sample_skips_the_encoder(page):
    click(page, "Try a sample picture")
    assert "boat" in answer(page, 0)
    say(page, "What color is the boat?")
    assert "red" in answer(page, 1)
    first, second = page.locator(".timings").all_inner_texts()
    assert re.search(r"Preprocessing.*Encoder \d.*Queue.*Prefill.*Decoding", first, re.DOTALL)
    assert "Encoder skipped (1 cached)" in second


def test_text_stays_text_and_each_snippet_repeats_the_request(page, tmp_path):
    (tmp_path / HOSTILE_NAME).write_bytes(image_files.circle("red"))
    page.locator("#chat-files").set_input_files(tmp_path / HOSTILE_NAME)
    expect(page.get_by_label("Attachments")).to_contain_text(HOSTILE_NAME)
    forced = "<b>$HOME `id` \\ é</b>"
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("JSON schema").fill(json.dumps({"const": forced}))
    say(page, "<i>What</i> is $(this)?")
    assert json.loads(answer(page, 0)) == forced
    assert page.locator("#chat-log :is(b, i)").count() == 0

    completion = json.loads(run_snippet(page, "curl", tmp_path))
    assert json.loads(completion["choices"][0]["message"]["content"]) == forced
    assert json.loads(run_snippet(page, "Python", tmp_path)) == forced
    assert f'"prompt_tokens": {completion["usage"]["prompt_tokens"]}' in run_snippet(
        page, "grpcurl", tmp_path
    )
    assert [path.name for path in tmp_path.iterdir()] == [HOSTILE_NAME]


def test_a_dropped_video_and_a_pasted_pdf_reach_the_model(page):
    send_file(page, "drop", "clip.mp4", "video/mp4", video_files.counting(2))
    send_file(page, "paste", "note.pdf", "application/pdf", pdf_files.of_texts("Hello"))
    send_file(page, "drop", "song.wav", "audio/wav", b"RIFF")
    expect(page.locator("#chat-notice")).to_contain_text("Recordings go under Speech")
    page.get_by_label("Max tokens").fill("2")
    with page.expect_request("**/chat/completions") as request:
        say(page, "What is this?")
    answer(page, 0)
    [message] = request.value.post_data_json["messages"]
    assert [part["type"] for part in message["content"]] == ["video_url", "file", "text"]
    expect(page.locator(".actions")).to_contain_text("cut off at the token limit")


def test_a_refusal_gives_the_message_back(page):
    send_file(page, "drop", "broken.png", "image/png", b"no picture")
    say(page, "My long question")
    expect(page.locator("#chat-notice")).to_contain_text("The server refused this requestbroken.png: ")
    expect(page.get_by_label("Message")).to_have_value("My long question")
    click(page, "Remove broken.png")
    page.get_by_label("JSON schema").fill("{")
    click(page, "Send")
    expect(page.locator("#chat-notice")).to_contain_text("is not JSON")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("My long question")


def test_stop_frees_the_server_and_retry_answers_again(page, server):
    page.get_by_label("JSON schema").fill('{"type": "string", "minLength": 4000}')
    say(page, "Tell a story.")
    expect(page.locator(".answer")).not_to_be_empty()
    click(page, "Stop")
    expect(page.locator(".actions")).to_contain_text("Stopped")
    server.assert_left_clean()
    page.get_by_label("JSON schema").fill('{"const": 7}')
    click(page, "Retry")
    assert answer(page, 0) == "7"
    page.get_by_label("JSON schema").fill("{")
    click(page, "Retry")
    expect(page.locator("#chat-notice")).to_contain_text("is not JSON")
    assert answer(page, 0) == "7"


@pytest.mark.parametrize("view", ["Chat", "Speech", "Search"])
def test_a_phone_needs_no_sideways_scrolling_and_every_control_has_a_name(page, view):
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_role("link", name=view).press("Enter")
    page.get_by_role("button", name="sample").press("Enter")
    expect(page.locator(".timings")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    unnamed = r"^ *- (button|textbox|combobox|spinbutton|searchbox|link)(?! \")"
    assert re.findall(unnamed, page.locator("body").aria_snapshot(), re.MULTILINE) == []
