"""The bytes that a picture or a recording carries, in any of the ways that clients spell a data URL."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from triptych.core.errors import invalid
from triptych.v1.content_pb2 import Audio, Image

Source = Image | Audio
_WEB = re.compile(r"\s*https?://", re.IGNORECASE)
_SCHEME = re.compile(rb"([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE)
_DATA_HEADER = re.compile(rb'data:((?:"[^"]{0,500}"|[^,]){0,1000}+),\s*', re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PATH = re.compile(rb"[\w ./\\~-]{1,500}\.\w{2,5}")


def is_on_web(source: Source) -> bool:
    return bool(_WEB.match(source.url))


def file_bytes(source: Source, param: str) -> bytes:
    """For a source that is not on the web."""
    if not source.HasField("url"):
        return source.data
    url = source.url.encode().strip()
    header = _DATA_HEADER.match(url)
    if not header:
        if _SCHEME.match(url) or _PATH.fullmatch(url):
            raise invalid(
                param, "give a data URL, or an http or https address; the server's files are not read"
            )
        return _from_base64(url, param)
    if b"base64" not in header[1].lower():
        return unquote_to_bytes(url[header.end() :])
    # A client that adds the header to a whole data URL has said the same twice.
    header = _DATA_HEADER.match(url, header.end()) or header
    return _from_base64(url[header.end() :], param)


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
    text = text.translate(_URL_SAFE, b" \t\r\n\f").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise invalid(param, "the data is not valid base64") from None
