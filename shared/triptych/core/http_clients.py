"""A pool of HTTP clients for many concurrent requests to one server."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx


class HttpClients:
    """Lends each request a client of its own, since httpx's pool takes time in the square of its size."""

    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._base_url = base_url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else None
        self._ssl_context = httpx.create_ssl_context()
        self._idle: list[httpx.AsyncClient] = []

    @contextmanager
    def borrow(self) -> Iterator[httpx.AsyncClient]:
        """Gives a client whose paths start at the server's root, such as "/v1/models"."""
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            yield client
        finally:
            self._idle.append(client)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _new_client(self) -> httpx.AsyncClient:
        # No proxy of the environment could reach this machine's loopback.
        is_local = httpx.URL(self._base_url).host in ("127.0.0.1", "::1", "localhost")
        return httpx.AsyncClient(
            base_url=self._base_url,
            headers=self._headers,
            verify=self._ssl_context,
            trust_env=not is_local,
            timeout=None,
        )
