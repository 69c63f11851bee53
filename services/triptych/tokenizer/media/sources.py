"""Reads the file that a request carries, as bytes or in any of the ways that clients write a data URL."""

import binascii
import io
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.errors import invalid
from triptych.core.limits import MAX_SAMPLED_FRAMES
from triptych.v1.content_pb2 import Audio, Document, Image, Video

MediaSource = Image | Audio | Video | Document
"""A request's message for one attachment, which has either `data` or a `url`."""

_HTTP_URL = re.compile(r"\s{0,1000}https?://", re.IGNORECASE)
_URL_SCHEME = re.compile(rb"([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE)
_BASE64_HEADER = re.compile(
    rb"(data:|image/|audio/|video/|application/).{0,1000}?base64\s{0,1000}(;[^,]{0,100})?,\s{0,1000}",
    re.IGNORECASE,
)
_JPEG_LIST_HEADER = b"data:video/jpeg"
_PLAIN_HEADER = re.compile(rb"data:[^,]{0,1000},", re.IGNORECASE)
_BASE64_TEXT = re.compile(rb"[\w+/=-]+")
_FILE_PATH = re.compile(rb"[\w ./\\~-]{1,500}\.\w{2,5}")
_UNFINISHED_ESCAPE = re.compile(rb"%[0-9a-fA-F]?\Z|\\\Z")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_CHUNK_BYTES = 256 * 1024
"""How much text is decoded in one call, which holds the GIL. It is a multiple of base64's 4 characters."""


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
        if header[0].lower().startswith(_JPEG_LIST_HEADER):
            return _decode_jpeg_list(url[header.end() :], param)
        return _decode_base64(url[header.end() :], param)
    if header := _PLAIN_HEADER.match(url):
        data = b"".join(map(unquote_to_bytes, _split_between_escapes(url[header.end() :])))
        # No media file begins with base64's characters alone, so the client has only forgotten ";base64".
        if _BASE64_TEXT.fullmatch(data[:64]):
            return _decode_base64(data, param)
        return data
    if _URL_SCHEME.match(url) or _FILE_PATH.fullmatch(url):
        raise invalid(param, "give a data URL, or an http or https address; the server's files are not read")
    return _decode_base64(url, param)


def _decode_jpeg_list(text: bytes, param: str) -> bytes:
    """Joins the frames of vLLM's `video/jpeg`, which are JPEG files in base64 with commas between."""
    if text.count(b",") >= MAX_SAMPLED_FRAMES:
        raise invalid(param, f"it has more than the limit of {MAX_SAMPLED_FRAMES} frames")
    return b"".join(_decode_base64(frame, param) for frame in text.split(b","))


def _decode_base64(text: bytes, param: str) -> bytes:
    """Decodes base64 of either alphabet, after undoing the damage that clients commonly do to it."""
    if text.startswith(b"b'") and text.endswith(b"'"):
        # The client has put Python bytes into a string without decoding them.
        text = text[2:-1]
    chunks = [_unescape_base64(chunk) for chunk in _split_between_escapes(text)]
    # Passing through a web form turns plus signs into spaces.
    are_spaces_plus_signs = not any(b"+" in chunk or b"\n" in chunk for chunk in chunks)
    for index, chunk in enumerate(chunks):
        if are_spaces_plus_signs:
            chunk = chunk.replace(b" ", b"+")
        chunks[index] = chunk.translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n\f")
    text = b"".join(chunks).rstrip(b"=")
    chunks.clear()
    try:
        return _decode_unpadded_base64(text)
    except binascii.Error:
        raise invalid(param, "the data is not valid base64") from None


def _split_between_escapes(text: bytes) -> Iterator[bytes]:
    """Yields a text in chunks, none of which ends inside a percent or backslash escape."""
    start = 0
    while start < len(text):
        raise_if_cancelled()
        end = start + _CHUNK_BYTES
        if escape := _UNFINISHED_ESCAPE.search(text, end - 2, end):
            end = escape.start()
        yield text[start:end]
        start = end


def _unescape_base64(text: bytes) -> bytes:
    """Undoes the escapes that a URL or a second round of JSON adds to base64."""
    if b"%" in text:
        for character in b"+/=\r\n":
            for escape in (b"%%%02X" % character, b"%%%02x" % character):
                text = text.replace(escape, bytes([character]))
    if b"\\" in text:
        text = text.replace(b"\\n", b"").replace(b"\\r", b"").replace(b"\\/", b"/")
    return text


def _decode_unpadded_base64(text: bytes) -> bytes:
    """Decodes standard base64 that has no padding. Raises binascii.Error for anything else."""
    if b"=" in text:
        raise binascii.Error
    data = io.BytesIO()
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk = text[start : start + _CHUNK_BYTES]
        padding = b"=" * (-len(chunk) % 4)
        data.write(binascii.a2b_base64(chunk + padding, strict_mode=True))
    return data.getvalue()
