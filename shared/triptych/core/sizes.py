"""Parses and formats byte counts in human-readable units."""

import re

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Parses a size such as `512MiB`, `2Gi`, `1.5GB` or `4096` into bytes, or raises ValueError.

    As in vLLM, a bare `G` is binary and a bare `g` is decimal.
    """
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 2GiB")
    number, prefix, has_i, has_b = match.groups()
    if not prefix:
        return int(float(number))
    is_binary = has_i or (prefix.isupper() and not has_b)
    base = 1024 if is_binary else 1000
    exponent = "kmgt".index(prefix.lower()) + 1
    return int(float(number) * base**exponent)


def format_size(num_bytes: int) -> str:
    """Formats a byte count in the largest binary unit that fits, such as `1.5 GiB` or `12 bytes`."""
    for unit_bytes, unit in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if num_bytes >= unit_bytes:
            number = f"{num_bytes / unit_bytes:.1f}".removesuffix(".0")
            return f"{number} {unit}"
    return f"{num_bytes} bytes"
