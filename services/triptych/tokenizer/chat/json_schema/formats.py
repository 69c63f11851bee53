"""The string formats that Pydantic, Zod and OpenAPI write but llguidance lacks, as equivalent schemas."""

from typing import Any

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_MONTH_AND_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31"
_BASE64 = "^(?:{0}{{4}})*(?:{0}{{2}}==|{0}{{3}}=)?$"

_UNCONSTRAINED = ("binary", "password", "path")
_PATTERNS = {
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "byte": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "fraction": r"^-?[0-9]+(?:\.[0-9]+|/0*[1-9][0-9]*)?$",
    "ipv4interface": rf"^{_OCTET}(?:\.{_OCTET}){{3}}(?:/(?:3[0-2]|[12]?[0-9]))?$",
    "json-pointer": "^(?:/(?:[^/~]|~[01])*)*$",
    "relative-json-pointer": "^(?:0|[1-9][0-9]*)(?:#|(?:/(?:[^/~]|~[01])*)*)$",
} | {
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in range(1, 9)
}
_NAMES_OF_PATTERNS = (
    *(
        "base64",
        "base64url",
        "cidrv4",
        "cidrv6",
        "cuid",
        "cuid2",
        "e164",
        "emoji",
        "ends_with",
        "guid",
        "hex",
    ),
    *("includes", "ksuid", "lowercase", "mac", "nanoid", "starts_with", "ulid", "uppercase", "xid"),
)
"""Formats that Zod writes beside the pattern which defines them, as it does those of hashes."""

KEY_PATTERNS = _PATTERNS | {
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "ipv4": rf"^{_OCTET}(?:\.{_OCTET}){{3}}$",
    "date": f"^[0-9]{{4}}-(?:{_MONTH_AND_DAY})$",
}
"""The patterns of formats for an object's keys, to which llguidance applies no format."""


def format_schema(name: str, has_pattern: bool) -> dict[str, Any] | None:
    """Returns a schema for a format that llguidance lacks, or None if there is none."""
    is_zod_name = name in _NAMES_OF_PATTERNS or name.endswith(("_hex", "_base64", "_base64url"))
    if name in _UNCONSTRAINED or (has_pattern and is_zod_name):
        return {}
    if name == "ipvanyaddress":
        return {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}
    return {"pattern": _PATTERNS[name]} if name in _PATTERNS else None
