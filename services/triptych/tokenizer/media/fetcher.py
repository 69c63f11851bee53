"""Downloads a request's media URLs, within limits on address, time, size and redirects.

A host name is resolved once, and the connection goes to an address that was checked, so DNS rebinding gains
nothing. No cookies are kept, and the environment's proxy variables are not read.
"""

import asyncio
import base64
from collections import deque
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import httpx

from triptych.core.admission import charge_bytes
from triptych.core.errors import TooLarge, invalid
from triptych.core.ports import Resolver, system_resolver
from triptych.core.settings import Settings
from triptych.core.sizes import format_size
from triptych.core.streams import task_group
from triptych.telemetry.request_log import current_record
from triptych.telemetry.timeline import Phase
from triptych.telemetry.traces import span
from triptych.tokenizer.media.address_policy import AddressPolicy
from triptych.tokenizer.media.sources import MediaSource, has_http_url

_MAX_SHARED_CONNECTIONS = 64
"""The most downloads at once, besides one for each request."""
_CONNECT_TIMEOUT_SECONDS = 2
"""How long to wait for one of a host's addresses before trying the next. The last has no such limit."""
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_COMPRESSED_ENCODINGS = ("gzip", "deflate", "br", "zstd")


class _FetchError(Exception):
    """A download was refused or failed. The message never quotes the URL, which may hold a secret."""


@dataclass
class _ByteBudget:
    """The limit on the bytes that all of one request's URLs may bring."""

    limit: int
    used: int = 0

    def check(self, num_bytes: int, param: str) -> None:
        """Raises TooLarge if `num_bytes` more would exceed the limit."""
        if self.used + num_bytes > self.limit:
            problem = f"the request's media is larger than {format_size(self.limit)} (--max-request-bytes)"
            raise TooLarge(f"{param}: {problem}", param)


class MediaFetcher:
    """The HTTP client that downloads media for all of a tokenizer's requests."""

    def __init__(self, settings: Settings, resolve: Resolver = system_resolver) -> None:
        self._settings = settings
        self._resolve = resolve
        self._policy = AddressPolicy(settings)
        # Connections are pooled by address, so one that was kept alive could serve another host name.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(proxy=settings.media_proxy, limits=limits)
        self._shared_connections = asyncio.Semaphore(_MAX_SHARED_CONNECTIONS)
        self._headers = {
            "User-Agent": f"Triptych/{version('triptych')}",
            "Accept": "image/*, audio/*, video/*, application/pdf, */*;q=0.5",
            "Accept-Encoding": "identity",
        }

    async def fetch_all(self, sources: Mapping[str, MediaSource]) -> None:
        """Replaces each http(s) URL, in place, with the file's bytes. The keys name the sources in errors."""
        budget = _ByteBudget(self._settings.max_request_bytes)
        pending = deque((param, source) for param, source in sources.items() if has_http_url(source))
        waiting: set[asyncio.Task[None]] = set()

        async def fetch_on_shared_connection() -> None:
            async with self._shared_connections:
                waiting.discard(asyncio.current_task())
                if pending:
                    await self._fetch(*pending.pop(), budget)

        async with task_group() as tasks:
            waiting.update(tasks.create_task(fetch_on_shared_connection()) for _ in range(len(pending) - 1))
            # The request's own connection goes on while others' slow URLs hold all the shared ones.
            while pending:
                await self._fetch(*pending.popleft(), budget)
            for task in waiting:
                task.cancel()

    async def _fetch(self, param: str, source: MediaSource, budget: _ByteBudget) -> None:
        """Downloads one source, and turns any failure into an error that names `param`."""
        timeout = self._settings.media_fetch_timeout
        try:
            with span("fetch"), current_record().timeline.part(Phase.FETCH):
                async with asyncio.timeout(timeout):
                    response = await self._get_following_redirects(httpx.URL(source.url.strip()))
                    async with aclosing(response):
                        source.data = await _read_body(response, param, budget)
            return
        except _FetchError as error:
            problem = str(error)
        except TimeoutError:
            problem = f"it took more than {timeout:g} s (--media-fetch-timeout)"
        except (httpx.InvalidURL, ValueError, OverflowError):
            problem = "it is not a valid URL"
        except (httpx.HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                problem = "its certificate is not trusted"
            else:
                problem = f"the connection failed ({type(error).__name__})"
        raise invalid(param, f"cannot fetch the URL: {problem}")

    async def _get_following_redirects(self, url: httpx.URL) -> httpx.Response:
        max_redirects = self._settings.max_media_redirects
        for _ in range(max_redirects + 1):
            response = await self._get(url)
            if response.status_code not in _REDIRECT_STATUSES or "location" not in response.headers:
                return response
            await response.aclose()
            url = url.join(response.headers["location"])
        raise _FetchError(f"it redirects more than {max_redirects} times (--max-media-redirects)")

    async def _get(self, url: httpx.URL) -> httpx.Response:
        """Checks a URL against the policy, and sends a GET to the first of its addresses that connects."""
        host = url.raw_host.decode()
        if url.scheme not in ("http", "https") or not host or not 0 < (url.port or 1) < 2**16:
            raise _FetchError("it does not lead to an http or https address")
        if not self._policy.allows_host(host):
            raise _FetchError(f"the host {host[:100]} is not among --allowed-media-domains")
        *targets, last_target = await self._resolve_targets(host)
        for target in targets:
            try:
                return await self._send(url, target, connect_timeout=_CONNECT_TIMEOUT_SECONDS)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return await self._send(url, last_target, connect_timeout=None)

    async def _resolve_targets(self, host: str) -> list[str]:
        """Returns the checked addresses to connect to. A proxy gets the name, which perhaps only it knows."""
        try:
            addresses = await self._resolve(host)
        except OSError:
            addresses = []
        if not all(map(self._policy.allows_address, addresses)):
            raise _FetchError(f"{host[:100]} has a private or local address (see --allowed-media-networks)")
        if self._settings.media_proxy:
            return [host]
        if not addresses:
            raise _FetchError(f"the host {host[:100]} was not found")
        return addresses

    async def _send(self, url: httpx.URL, target: str, connect_timeout: float | None) -> httpx.Response:
        """Sends a GET for `url` to `target`, with the URL's own host in the Host header and for TLS."""
        headers = self._headers | {"Host": url.netloc.decode()}
        if url.userinfo:
            credentials = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            headers["Authorization"] = f"Basic {credentials}"
        extensions: dict[str, Any] = {"timeout": {"connect": connect_timeout}}
        host = url.raw_host.decode()
        if target != host:
            extensions["sni_hostname"] = host
        request = httpx.Request("GET", url.copy_with(host=target), headers=headers, extensions=extensions)
        return await self._transport.handle_async_request(request)


async def _read_body(response: httpx.Response, param: str, budget: _ByteBudget) -> bytes:
    """Reads a successful, uncompressed response, counting its bytes against the request's limits."""
    if response.status_code != 200:
        raise _FetchError(f"its server answered with the status {response.status_code}")
    if response.headers.get("content-encoding", "identity").lower() in _COMPRESSED_ENCODINGS:
        raise _FetchError("its server compressed the file, though it was asked not to")
    budget.check(int(response.headers.get("content-length", 0)), param)
    chunks = []
    async for chunk in response.aiter_raw():
        budget.check(len(chunk), param)
        budget.used += len(chunk)
        charge_bytes(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)
