"""A guarded server of a text model, under a prefix, that goes away and comes back."""

import pytest
from playwright.sync_api import expect

from support import scripted_model
from support.pages import click, run_snippet, say
from support.processes import Command, Serve

pytestmark = pytest.mark.slow

KEY = "hunter2"


def test_the_key_reasoning_and_a_lost_connection(open_page, tmp_path):
    arguments = [scripted_model.save(tmp_path), f"--api-key={KEY}", "--root-path=/llm"]
    with Serve(*arguments) as server:
        page = open_page(f"{server.url}/llm/")
        page.get_by_label("API key").fill("wrong")
        click(page, "Connect")
        expect(page.get_by_role("alert").first).to_contain_text("did not accept")
        page.get_by_label("API key").fill(KEY)
        click(page, "Connect")
        expect(page.get_by_role("link")).to_have_text(["Chat"])
        expect(page.get_by_label("Picture detail")).to_be_hidden()

        page.get_by_label("Max tokens").fill("3")
        say(page, "Think.")
        expect(page.locator(".timings")).to_be_visible()
        expect(page.locator(".reasoning p")).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.locator(".reasoning p")).to_have_text(scripted_model.ENDLESS_THOUGHT * 3)
        assert "Hmm" in run_snippet(page, "curl", tmp_path, TRIPTYCH_API_KEY=KEY)
        assert KEY not in page.locator("#snippet-code").input_value()

    say(page, "Are you there?")
    expect(page.locator("#chat-notice")).to_contain_text("The connection was lost")
    expect(page.locator("#connection")).to_contain_text("keeps trying")
    with Command("serve", *arguments, "--port", server.port, "--grpc-port", server.grpc_port):
        expect(page.locator("#connection")).to_be_empty()
        expect(page.get_by_label("Message")).to_have_value("Are you there?")
        click(page, "Send")
        expect(page.locator(".timings")).to_have_count(2)


def test_no_playground_serves_none_of_it(tiny_llama):
    with Serve(tiny_llama, "--no-playground") as server:
        assert {server.http.get(path).status_code for path in ("/", "/playground/main.js")} == {404}
        assert "browser" not in server.output
