"""Reads the file that a request carries, as bytes or in any of the ways that clients write a data URL."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from triptych.core.errors import invalid
from triptych.v1.content_pb2 import Audio, Image

MediaSource = Image | Audio
"""A request's message for one attachment, which has either `data` or a `url`."""

_HTTP_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_URL_SCHEME = re.compile(rb"([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE)
_BASE64_HEADER = re.compile(rb"(data:|image/|audio/).{0,1000}?base64\s*(;[^,]{0,100})?,\s*", re.IGNORECASE)
_PLAIN_HEADER = re.compile(rb"data:[^,]{0,1000},", re.IGNORECASE)
_BASE64_TEXT = re.compile(rb"[\w+/=-]+")
_FILE_PATH = re.compile(rb"[\w ./\\~-]{1,500}\.\w{2,5}")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def has_http_url(source: MediaSource) -> bool:
    """Returns whether the source must be downloaded before it can be read."""
    return bool(_HTTP_URL.match(source.url))


def read_source(source: MediaSource, param: str) -> bytes:
    """Returns the file in a source that has bytes or a data URL. Errors name the request's field `param`."""
    if not source.HasField("url"):
        return source.data
    url = source.url.encode().strip()
    if header := _BASE64_HEADER.match(url):
        # Some clients add the header to what is already a data URL.
        header = _BASE64_HEADER.match(url, header.end()) or header
        return _decode_base64(url[header.end() :], param)
    if header := _PLAIN_HEADER.match(url):
        data = unquote_to_bytes(url[header.end() :])
        # No media file begins with base64's characters alone, so the client has only forgotten ";base64".
        if _BASE64_TEXT.fullmatch(data[:64]):
            return _decode_base64(data, param)
        return data
    if _URL_SCHEME.match(url) or _FILE_PATH.fullmatch(url):
        raise invalid(param, "give a data URL, or an http or https address; the server's files are not read")
    return _decode_base64(url, param)


def _decode_base64(text: bytes, param: str) -> bytes:
    """Decodes base64 of either alphabet, after undoing the damage that clients commonly do to it."""
    if text.startswith(b"b'") and text.endswith(b"'"):
        # The client has put Python bytes into a string without decoding them.
        text = text[2:-1]
    if b"%" in text:
        for character in b"+/=\r\n":
            for escape in (b"%%%02X" % character, b"%%%02x" % character):
                text = text.replace(escape, bytes([character]))
    if b"\\" in text:
        text = text.replace(b"\\n", b"").replace(b"\\r", b"").replace(b"\\/", b"/")
    if b"+" not in text and b"\n" not in text:
        # Passing through a web form turns plus signs into spaces.
        text = text.replace(b" ", b"+")
    text = text.translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n\f").rstrip(b"=")
    padding = b"=" * (-len(text) % 4)
    try:
        return binascii.a2b_base64(text + padding, strict_mode=True)
    except binascii.Error:
        raise invalid(param, "the data is not valid base64") from None
