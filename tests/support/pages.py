"""Steps that a user takes in the playground."""

import base64
import os
import subprocess
import sys

_SEND_FILE = """([type, name, mimeType, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, {type: mimeType}));
  const event = type === "drop"
    ? new DragEvent(type, {dataTransfer: transfer, bubbles: true})
    : new ClipboardEvent(type, {clipboardData: transfer, bubbles: true});
  document.body.dispatchEvent(event);
}"""


def send_file(page, how, name, mime_type, data):
    """Gives the page a file by "drop" or "paste"."""
    page.evaluate(_SEND_FILE, [how, name, mime_type, base64.b64encode(data).decode()])


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def run_snippet(page, language, folder, **variables):
    """Copies the last request as code, runs that in `folder`, and returns what it prints."""
    click(page, f"Copy as {language}")
    page.get_by_role("heading", name=f"Copied as {language}").wait_for()
    code = page.evaluate("navigator.clipboard.readText()")
    click(page, "Close")
    command = [sys.executable if language == "Python" else "bash", "-c", code]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)
