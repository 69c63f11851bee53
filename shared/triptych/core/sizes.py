"""Byte counts as people write them."""

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Reads `512MiB`, `2Gi`, `1.5GB` or `4096`. As in vLLM, a bare `G` is binary and a bare `g` decimal."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 2GiB")
    number, prefix, binary, byte = match.groups()
    if not prefix:
        return int(float(number))
    base = 1024 if binary or (prefix.isupper() and not byte) else 1000
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def format_size(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size} bytes"
