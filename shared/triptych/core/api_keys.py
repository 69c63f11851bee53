"""Authentication of clients by the keys given in `--api-key`."""

import hashlib
from collections.abc import Iterable

from triptych.core.errors import Unauthenticated


class ApiKeys:
    """The API keys that a server accepts. With no keys, it accepts every client."""

    def __init__(self, keys: Iterable[str]) -> None:
        # Digests are compared in place of keys, so that timing reveals nothing about a key.
        self._digests = {_digest(key) for key in keys}
        if _digest("") in self._digests:
            raise ValueError("an API key is empty, which would let every client in")

    def is_authorized(self, authorization: str | None) -> bool:
        """Returns whether an `Authorization` header value, `Bearer KEY`, grants access."""
        if not self._digests:
            return True
        scheme, _, key = (authorization or "").strip().partition(" ")
        return scheme.lower() == "bearer" and _digest(key.strip()) in self._digests

    def require(self, authorization: str | None) -> None:
        """Raises `Unauthenticated` unless an `Authorization` header value grants access."""
        if not self.is_authorized(authorization):
            problem = "the API key is wrong" if authorization else "an API key is needed"
            raise Unauthenticated(f"{problem}; send it as 'Authorization: Bearer KEY'")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
