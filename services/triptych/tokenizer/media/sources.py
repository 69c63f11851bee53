"""The bytes that a picture or a recording carries, in any of the ways that clients spell a data URL."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from triptych.core.errors import invalid
from triptych.v1.content_pb2 import Audio, Image

Source = Image | Audio
_WEB = re.compile(r"\s*https?://", re.IGNORECASE)
_SCHEME = re.compile(rb"([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE)
_BASE64_HEADER = re.compile(rb"(data:|image/|audio/).{0,1000}?base64\s*(;[^,]{0,100})?,\s*", re.IGNORECASE)
_PLAIN_HEADER = re.compile(rb"data:[^,]{0,1000},", re.IGNORECASE)
_BASE64 = re.compile(rb"[\w+/=-]+")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PATH = re.compile(rb"[\w ./\\~-]{1,500}\.\w{2,5}")


def is_on_web(source: Source) -> bool:
    return bool(_WEB.match(source.url))


def file_bytes(source: Source, param: str) -> bytes:
    """For a source that is not on the web."""
    if not source.HasField("url"):
        return source.data
    url = source.url.encode().strip()
    if header := _BASE64_HEADER.match(url):
        # A client that adds the header to a whole data URL has said the same twice.
        header = _BASE64_HEADER.match(url, header.end()) or header
        return _from_base64(url[header.end() :], param)
    if header := _PLAIN_HEADER.match(url):
        data = unquote_to_bytes(url[header.end() :])
        # No file is all base64's letters, so the client has only forgotten to say so.
        return _from_base64(data, param) if _BASE64.fullmatch(data[:64]) else data
    if _SCHEME.match(url) or _PATH.fullmatch(url):
        raise invalid(param, "give a data URL, or an http or https address; the server's files are not read")
    return _from_base64(url, param)


def _from_base64(text: bytes, param: str) -> bytes:
    if text.startswith(b"b'") and text.endswith(b"'"):
        # Python's bytes, put into a string without being decoded.
        text = text[2:-1]
    if b"%" in text:
        for character in b"+/=\r\n":
            for escape in (b"%%%02X" % character, b"%%%02x" % character):
                text = text.replace(escape, bytes([character]))
    if b"\\" in text:
        text = text.replace(b"\\n", b"").replace(b"\\r", b"").replace(b"\\/", b"/")
    if b"+" not in text and b"\n" not in text:
        # What passing through a web form does.
        text = text.replace(b" ", b"+")
    text = text.translate(_URL_SAFE, b" \t\r\n\f").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise invalid(param, "the data is not valid base64") from None
