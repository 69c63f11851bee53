"""The keys that callers must give."""

import hashlib
from collections.abc import Iterable

from triptych.core.errors import Unauthenticated


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        # Comparing digests tells a caller with a clock nothing about the keys.
        self._digests = set(map(_digest, keys))

    def accept(self, authorization: str | None) -> bool:
        """With no keys, everyone is accepted."""
        if not self._digests:
            return True
        scheme, _, key = (authorization or "").strip().partition(" ")
        return scheme.lower() == "bearer" and _digest(key.strip()) in self._digests

    def require(self, authorization: str | None) -> None:
        if not self.accept(authorization):
            problem = "the API key is wrong" if authorization else "an API key is needed"
            raise Unauthenticated(f"{problem}; send it as 'Authorization: Bearer KEY'")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
