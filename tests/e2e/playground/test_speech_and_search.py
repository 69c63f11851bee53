"""Transcripts of files and of the microphone, and picture search."""

import json

import pytest
from playwright.sync_api import expect

from support import image_files
from support.cues import parse_cues
from support.pages import click, run_snippet, send_file

pytestmark = pytest.mark.slow


def test_the_transcript_follows_the_player_and_a_word_seeks(page, spoken, tmp_path):
    path = tmp_path / 'a; "b".wav'
    path.write_bytes(spoken)
    page.get_by_role("link", name="Speech").click()
    page.locator("#speech-file").set_input_files(path)
    words = page.locator("#transcript button")
    words.first.press("ArrowRight")
    expect(words.nth(1)).to_be_focused()
    words.nth(4).click()
    assert page.locator("audio").evaluate("player => player.currentTime") > 0.5
    expect(words.last).to_have_attribute("aria-current", "true")

    text = page.locator("#transcript").text_content()
    with page.expect_download() as download:
        click(page, "Download SRT")
    assert parse_cues(download.value.path().read_text())
    assert json.loads(run_snippet(page, "curl", tmp_path))["text"] == text
    assert run_snippet(page, "Python", tmp_path) == text + "\n"
    assert "park" in run_snippet(page, "grpcurl", tmp_path)


def test_the_microphone_is_transcribed_live_and_can_then_be_played(page):
    page.get_by_role("link", name="Speech").click()
    click(page, "Use the microphone")
    expect(page.locator("#transcript")).to_contain_text("park")
    click(page, "Stop recording")
    expect(page.locator("#transcript button", has_text="park").first).to_be_visible()
    assert page.locator("audio").evaluate("player => player.duration") > 1


def test_pictures_are_ranked_and_a_bad_one_is_named(page, tmp_path):
    page.get_by_role("link", name="Search").click()
    click(page, "Try some samples")
    best = page.locator("#results li").first
    expect(page.locator("#search-footer")).to_contain_text("6 ranked")
    expect(best).to_contain_text("boat.png")
    send_file(page, "drop", "blue.png", "image/png", image_files.circle("blue"))
    send_file(page, "drop", "broken.png", "image/png", b"no picture")
    expect(page.locator("#search-notice")).to_contain_text("broken.png was left out")
    page.get_by_label("Query").fill("a blue circle")
    click(page, "Search")
    expect(best).to_contain_text("blue.png")
    expect(page.locator("#search-footer")).to_contain_text("7 ranked")
    assert len(json.loads(run_snippet(page, "Python", tmp_path))) == 768
