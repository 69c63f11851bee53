"""Parsers for the values of settings.

Each takes the text of a flag, an environment variable or a config file entry, and returns the value or raises
a ValueError that says what was expected.
"""

import ipaddress
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from triptych.core.limits import MAX_INT32
from triptych.core.sizes import GIB, KIB, parse_size

_TRUE_WORDS = ("true", "yes", "on", "1")
_VARIABLE_REFERENCE = re.compile(
    r"""
    \$\{ [A-Za-z_][\w.]* (:?[-?=+:] .*)? \}             # ${KEY} and ${KEY:-default}, anywhere in the text
    | \$\( [A-Za-z_]\w* (\s .*)? \)                     # Kubernetes' $(KEY), and $(cat file)
    | \{\{ [\w\s.|]+ \}\}                               # A template's {{ key }}
    | ^\$ ([A-Z_][A-Z0-9_]+ | (?i:[a-z_:]*key))$        # $KEY and $api_key, but not $ecret
    | ^% [A-Z_][A-Z0-9_]+ %$                            # Windows' %KEY%
    """,
    re.VERBOSE,
)


class OneOf:
    """A parser that accepts one of a fixed set of lowercase words, typed in any case."""

    def __init__(self, *choices: str) -> None:
        self.choices = choices
        # click reads a parser's `__name__`, as it would a function's.
        self.__name__ = "choice"

    def __call__(self, text: str) -> str:
        if text.lower() not in self.choices:
            raise ValueError(f"{text!r} is not one of {', '.join(self.choices)}")
        return text.lower()


def boolean(text: str) -> bool:
    """Parses true or false, yes or no, on or off, or 1 or 0."""
    parse_word = OneOf("true", "false", "yes", "no", "on", "off", "1", "0")
    return parse_word(text) in _TRUE_WORDS


def _int_in_range(text: str, minimum: int, maximum: int) -> int:
    if not text.strip().isdecimal() or not minimum <= int(text) <= maximum:
        raise ValueError(f"{text!r} is not a whole number from {minimum} to {maximum}")
    return int(text)


def positive_int(text: str) -> int:
    return _int_in_range(text, minimum=1, maximum=MAX_INT32)


def non_negative_int(text: str) -> int:
    return _int_in_range(text, minimum=0, maximum=MAX_INT32)


def num_tokens(text: str) -> int:
    """Parses a positive number of tokens. As in vLLM, `8k` is 8,000 and `8K` is 8,192."""
    if re.fullmatch(r"[\d.]+[kKmM]", text.strip()):
        text = str(parse_size(text))
    return positive_int(text)


def port(text: str) -> int:
    return _int_in_range(text, minimum=1, maximum=65535)


def milliseconds(text: str) -> int:
    """Parses a whole number of milliseconds, up to one second."""
    return _int_in_range(text, minimum=0, maximum=1000)


def json_depth(text: str) -> int:
    """Parses a limit on JSON nesting. It stays below 128, the deepest that the grammar compiler reads."""
    return _int_in_range(text, minimum=8, maximum=120)


def seconds(text: str) -> float:
    """Parses a positive, finite number of seconds."""
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return float(text)


def fraction(text: str) -> float:
    """Parses a number that is above 0 and at most 1."""
    if not 0 < float(text) <= 1:
        raise ValueError(f"{text!r} is not a share above 0 and at most 1")
    return float(text)


def rope_theta(text: str) -> float:
    """Parses the base of a rotary embedding."""
    if not 1 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a number above 1")
    return float(text)


def message_size(text: str) -> int:
    """Parses a size in bytes that a gRPC message can have."""
    num_bytes = parse_size(text)
    if not KIB <= num_bytes < 2 * GIB:
        raise ValueError(f"{text!r} is not at least 1KiB and under 2GiB, the most that gRPC can carry")
    return num_bytes


def _json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{text!r} is not JSON: {error}") from None


def json_object(text: str) -> dict[str, Any]:
    value = _json_value(text)
    if not isinstance(value, dict):
        raise ValueError(f"{text!r} is not a JSON object")
    return value


def media_limits(text: str) -> dict[str, int]:
    """Parses each modality's maximum count, as `{"image": 4}` or, in an older form, `image=4,audio=1`."""
    if re.fullmatch(r"\w+=\d+(,\s*\w+=\d+)*", text.strip()):
        text = json.dumps({modality: int(limit) for modality, limit in re.findall(r"(\w+)=(\d+)", text)})
    limits = json_object(text)
    for modality, limit in limits.items():
        if modality not in ("image", "audio", "video", "file") or type(limit) is not int or limit < 0:
            raise ValueError(f'expected counts such as {{"image": 4}}, not {json.dumps({modality: limit})}')
    return limits


def grpc_address(text: str) -> str:
    """Parses `HOST:PORT` or `unix:PATH`, dropping any `dns:///` prefix."""
    address = text.strip().removeprefix("dns:///")
    if address.startswith("unix:"):
        return address
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):(?P<port>\d+)", address)
    if not match:
        raise ValueError(f"{text!r} is not one HOST:PORT or unix:PATH; give several with spaces between")
    port(match["port"])  # Raises if the port is out of range.
    return address


def cors_origins(text: str) -> list[str]:
    """Parses web origins, given as a JSON list (as in vLLM) or separated by commas or spaces."""
    is_json = text.lstrip().startswith("[")
    values = _json_value(text) if is_json else text.replace(",", " ").split()
    origins = [str(value).strip().rstrip("/").lower() for value in values]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise ValueError(f"{origin!r} is neither * nor an origin such as https://app.example.com")
    return origins


def url_path(text: str) -> str:
    """Normalizes a URL path to one leading slash and no trailing one. The root becomes an empty string."""
    path = text.strip().strip("/")
    return f"/{path}" if path else ""


def existing_file(text: str) -> str:
    """Parses the path of a file that must exist, expanding a leading `~`."""
    path = Path(text).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no file {text}")
    return str(path)


def api_key(text: str) -> str:
    """Parses a key of printable ASCII characters without spaces. Errors never quote it."""
    # A key from a file or a Kubernetes Secret often ends in a line break.
    key = text.strip()
    if _VARIABLE_REFERENCE.search(key):
        raise ValueError("variables are not expanded; give the key itself, here or in TRIPTYCH_API_KEY")
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    return key


def domain(text: str) -> str:
    """Parses a host name that has no port or wildcard, and returns it in lowercase ASCII (IDNA)."""
    name = text.strip().lower().rstrip(".")
    if not name or re.search(r"[/*,@\s]", name) or name.count(":") == 1:
        raise ValueError(f"{text!r} is not a host name such as images.example.com")
    return name.encode("idna").decode()


def ip_network(text: str) -> str:
    """Parses an IP network in CIDR notation, clearing any host bits."""
    return str(ipaddress.ip_network(text.strip(), strict=False))


def proxy_url(text: str) -> str:
    """Parses the http or https URL of a proxy. Errors never quote it, since it may hold a password."""
    with suppress(ValueError):
        url = urlsplit(text.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return text.strip()
    raise ValueError(
        "expected a URL such as http://proxy.example.com:3128, with any password percent-encoded"
    )


def endpoint_url(text: str) -> str:
    """Parses a URL or `HOST:PORT`. Errors never quote it, since it may hold a password."""
    with suppress(ValueError):
        if urlsplit(text).port != 0:
            return text
    raise ValueError("expected a URL such as http://collector:4317, with any password percent-encoded")
