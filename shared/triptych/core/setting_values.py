"""Reads the values of settings from text. Each reader raises ValueError, saying what it expected."""

import ipaddress
import json
import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from triptych.core.sizes import GIB, KIB, parse_size


def whole(text: str, lowest: int = 1, highest: int = 2**31 - 1) -> int:
    if not text.strip().isdecimal() or not lowest <= int(text) <= highest:
        raise ValueError(f"{text!r} is not a whole number from {lowest} to {highest}")
    return int(text)


def count(text: str) -> int:
    return whole(text, 0)


def tokens(text: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    return whole(str(parse_size(text)) if re.fullmatch(r"[\d.]+[kKmM]", text.strip()) else text)


def port(text: str) -> int:
    return whole(text, 1, 65535)


def address(text: str) -> str:
    name = text.strip().removeprefix("dns:///")
    if not name.startswith("unix:"):
        if not (parts := re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):(\d+)", name)):
            raise ValueError(f"{text!r} is not one HOST:PORT or unix:PATH; give several with spaces between")
        port(parts[1])
    return name


def milliseconds(text: str) -> int:
    return whole(text, 0, 1000)


def depth(text: str) -> int:
    # The grammar compiler reads no JSON that is deeper than 128.
    return whole(text, 8, 120)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return float(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(f"{text!r} is not a share above 0 and at most 1")
    return float(text)


def message_size(text: str) -> int:
    if not KIB <= (size := parse_size(text)) < 2 * GIB:
        raise ValueError(f"{text!r} is not at least 1KiB and under 2GiB, the most that gRPC can carry")
    return size


def switch(text: str) -> bool:
    return OneOf("true", "false", "yes", "no", "on", "off", "1", "0")(text) in ("true", "yes", "on", "1")


class OneOf:
    def __init__(self, *choices: str) -> None:
        # click names a parser in its messages.
        self.choices, self.__name__ = choices, "choice"

    def __call__(self, text: str) -> str:
        if text.lower() not in self.choices:
            raise ValueError(f"{text!r} is not one of {', '.join(self.choices)}")
        return text.lower()


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{text!r} is not JSON: {error}") from None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := _json(text), dict):
        raise ValueError(f"{text!r} is not a JSON object")
    return value


def media_limits(text: str) -> dict[str, int]:
    limits = json_object(text)
    for kind, number in limits.items():
        if kind not in ("image", "audio", "video") or type(number) is not int or number < 0:
            raise ValueError(f'expected counts such as {{"image": 4}}, not {json.dumps({kind: number})}')
    return limits


def origins(text: str) -> list[str]:
    """A JSON list, as in vLLM, or origins between commas."""
    values = _json(text) if text.lstrip().startswith("[") else text.replace(",", " ").split()
    cleaned = [str(value).strip().rstrip("/").lower() for value in values]
    for origin in cleaned:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise ValueError(f"{origin!r} is neither * nor an origin such as https://app.example.com")
    return cleaned


def url_path(text: str) -> str:
    return f"/{text.strip().strip('/')}".rstrip("/")


def file(text: str) -> str:
    if not (path := Path(text).expanduser()).is_file():
        raise ValueError(f"there is no file {text}")
    return str(path)


def api_key(text: str) -> str:
    # A key from a file or a Secret often ends in a line break.
    if not re.fullmatch(r"[!-~]+", key := text.strip()):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    return key


def domain(text: str) -> str:
    name = text.strip().lower().rstrip(".")
    if not name or re.search(r"[/*,@\s]", name) or name.count(":") == 1:
        raise ValueError(f"{text!r} is not a host name such as images.example.com")
    return name.encode("idna").decode()


def network(text: str) -> str:
    return str(ipaddress.ip_network(text.strip(), strict=False))


def proxy(text: str) -> str:
    url = urlsplit(text.strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("expected a URL such as http://proxy.example.com:3128")
    return text.strip()
