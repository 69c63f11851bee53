from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.processes import Serve
from support.programs import require_program

CONFIG = Path(__file__).parents[3] / "examples/serve.yaml"


@pytest.fixture(scope="package")
def server():
    with Serve("--config", CONFIG) as server:
        yield server


@pytest.fixture(scope="package")
def browser(spoken, tmp_path_factory):
    """Chromium, whose microphone repeats the `spoken` fixture."""
    microphone = tmp_path_factory.mktemp("microphone") / "spoken.wav"
    microphone.write_bytes(spoken)
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone}",
    ]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=flags)


@pytest.fixture
def open_page(browser):
    """Opens a URL. The test fails if the page throws, breaks its policy or calls another address."""
    problems = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:

        def open_url(url):
            page = context.new_page()
            own = (url.partition("#")[0], "blob:")
            page.on("pageerror", problems.append)
            page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
            page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
            page.goto(url)
            return page

        yield open_url
    assert problems == []


@pytest.fixture
def page(open_page, server):
    page = open_page(server.url)
    expect(page.get_by_label("Message")).to_be_visible()
    return page
