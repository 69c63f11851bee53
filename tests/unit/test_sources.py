"""A data URL is read however a client writes it, and a local file never is."""

import base64
from urllib.parse import quote

import pytest

from support import image_files
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.media.sources import read_source
from triptych.v1.content_pb2 import Image

FILE = image_files.noise(0, (9, 9)) + b"\xfb\xff"
BASE64 = base64.b64encode(FILE).decode()
REQUEST_ID_HEADER = "data:image/png;base64,"


@pytest.mark.parametrize(
    "url",
    [
        REQUEST_ID_HEADER + BASE64.rstrip("="),
        REQUEST_ID_HEADER + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        REQUEST_ID_HEADER + base64.urlsafe_b64encode(FILE).decode(),
        REQUEST_ID_HEADER + quote(BASE64, safe=""),
        REQUEST_ID_HEADER + str(BASE64.encode()),
        REQUEST_ID_HEADER + REQUEST_ID_HEADER + BASE64,
        f' DATA:image/jpg;charset=utf-8;name="a,b.png";BASE64, {BASE64}\n',
        "data:;base64," + BASE64,
        "data:image/png," + BASE64,
        "data:image/png;name=a,b.png;base64," + BASE64,
        "image/png;base64," + BASE64,
        REQUEST_ID_HEADER + BASE64.replace("+", " "),
        "data:image/png," + quote(FILE),
        BASE64,
        REQUEST_ID_HEADER + base64.encodebytes(FILE).decode().replace("\n", "\\n").replace("/", "\\/"),
    ],
    ids=range(15),
)
@pytest.mark.parametrize("chunk_bytes", [4, 8, 2**18])
def test_spellings_of_a_data_url(url, chunk_bytes, monkeypatch):
    monkeypatch.setattr("triptych.tokenizer.media.sources._CHUNK_BYTES", chunk_bytes)
    assert read_source(Image(url=url), "part") == FILE


@pytest.mark.parametrize("url", ["file:///tmp/a.png", "/tmp/a.png", "C:\\a.png", "ftp://host/a.png"])
def test_no_local_file_is_read(url):
    with pytest.raises(InvalidRequest, match="files are not read"):
        read_source(Image(url=url), "part")
