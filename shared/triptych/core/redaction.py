"""Removes credentials from text that is about to be printed or logged."""

import re

REDACTED = "***"

_WORD = re.compile(r"\S+")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def redact(text: str) -> str:
    """Replaces Hugging Face tokens, and the user, password and query of each URL, with `***`."""
    return _WORD.sub(lambda word: _redact_url(word[0]), _HUB_TOKEN.sub(REDACTED, text))


def _redact_url(word: str) -> str:
    """Redacts a word that is a URL or `USER:PASSWORD@HOST`, and returns any other word as it is."""
    # urlsplit is of no use here: the URLs that get into messages are often those that it misreads.
    scheme, separator, rest = word.partition("://")
    if not separator:
        user_info, _, host = word.rpartition("@")
        return f"{REDACTED}@{host}" if ":" in user_info else word
    if "@" in rest:
        rest = f"{REDACTED}@{rest.rpartition('@')[2]}"
    address, question_mark, _ = rest.partition("?")
    return scheme + separator + address + (f"?{REDACTED}" if question_mark else "")
