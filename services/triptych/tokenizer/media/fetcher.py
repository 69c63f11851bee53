"""Fetches a request's media from the web, within limits on address, time, size and redirects.

A name is resolved once, and the connection is made to an address that was checked, so a name that changes
its answer gains nothing. No cookies are kept, and the environment's proxy variables are not read.
"""

import asyncio
import base64
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from importlib.metadata import version

import httpx

from triptych.core.admission import charge_bytes
from triptych.core.errors import TooLarge, invalid
from triptych.core.ports import Resolver, system_resolver
from triptych.core.settings import Settings
from triptych.core.sizes import format_size
from triptych.telemetry.traces import span
from triptych.tokenizer.media.addresses import AddressPolicy
from triptych.tokenizer.media.sources import Source, is_on_web

MAX_CONNECTIONS = 64
_NEXT_ADDRESS_SECONDS = 2
_REDIRECTS = (301, 302, 303, 307, 308)


class _Refusal(Exception):
    """Its message says why, and never quotes a URL, which may hold a secret."""


@dataclass
class _Allowance:
    """The bytes that one request's URLs may still bring."""

    limit: int
    used: int = 0

    def require(self, size: int, param: str) -> None:
        if self.used + size > self.limit:
            problem = f"the request's media is larger than {format_size(self.limit)} (--max-request-bytes)"
            raise TooLarge(f"{param}: {problem}", param)


class Fetcher:
    def __init__(self, settings: Settings, resolve: Resolver = system_resolver) -> None:
        self._settings, self._resolve, self._policy = settings, resolve, AddressPolicy(settings)
        # Connections are pooled by address, and one that was kept could then serve another name.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(proxy=settings.media_proxy, limits=limits)
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._headers = {
            "User-Agent": f"Triptych/{version('triptych')}",
            "Accept": "image/*, audio/*, */*;q=0.5",
            "Accept-Encoding": "identity",
        }

    async def fill_in(self, sources: Mapping[str, Source]) -> None:
        """Replaces each web address with the bytes that it leads to. The keys name the sources in errors."""
        allowance = _Allowance(self._settings.max_request_bytes)
        try:
            async with asyncio.TaskGroup() as fetches:
                for param, source in sources.items():
                    if is_on_web(source):
                        fetches.create_task(self._fill_in(source, param, allowance))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _fill_in(self, source: Source, param: str, allowance: _Allowance) -> None:
        seconds = self._settings.media_fetch_timeout
        try:
            with span("fetch"):
                async with (
                    self._connections,
                    asyncio.timeout(seconds),
                    aclosing(await self._follow(httpx.URL(source.url.strip()))) as response,
                ):
                    source.data = await _read(response, param, allowance)
            return
        except _Refusal as refusal:
            problem = str(refusal)
        except TimeoutError:
            problem = f"it took more than {seconds:g} s (--media-fetch-timeout)"
        except (httpx.InvalidURL, ValueError, OverflowError):
            problem = "it is not a valid URL"
        except (httpx.HTTPError, OSError) as error:
            untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            problem = (
                "its certificate is not trusted"
                if untrusted
                else f"the connection failed ({type(error).__name__})"
            )
        raise invalid(param, f"cannot fetch the URL: {problem}")

    async def _follow(self, url: httpx.URL) -> httpx.Response:
        for _ in range(self._settings.max_media_redirects + 1):
            response = await self._get(url)
            if response.status_code not in _REDIRECTS or "location" not in response.headers:
                return response
            await response.aclose()
            url = url.join(response.headers["location"])
        raise _Refusal(
            f"it redirects more than {self._settings.max_media_redirects} times (--max-media-redirects)"
        )

    async def _get(self, url: httpx.URL) -> httpx.Response:
        host = url.raw_host.decode()
        if url.scheme not in ("http", "https") or not host or not 0 < (url.port or 1) < 2**16:
            raise _Refusal("it does not lead to an http or https address")
        if not self._policy.allows_host(host):
            raise _Refusal(f"the host {host[:100]} is not among --allowed-media-domains")
        headers = self._headers | {"Host": url.netloc.decode()}
        if url.userinfo:
            headers["Authorization"] = (
                "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            )
        *others, last = await self._targets(host)

        async def get(target: str, connect_seconds: float | None) -> httpx.Response:
            extensions = {"timeout": {"connect": connect_seconds}} | (
                {} if target == host else {"sni_hostname": host}
            )
            request = httpx.Request("GET", url.copy_with(host=target), headers=headers, extensions=extensions)
            return await self._transport.handle_async_request(request)

        for target in others:
            try:
                return await get(target, _NEXT_ADDRESS_SECONDS)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return await get(last, None)

    async def _targets(self, host: str) -> list[str]:
        """What to connect to. A proxy is given the name, which perhaps only it can resolve."""
        try:
            addresses = await self._resolve(host)
        except OSError:
            addresses = []
        if not all(map(self._policy.allows_address, addresses)):
            raise _Refusal(f"{host[:100]} has a private or local address (see --allowed-media-networks)")
        if self._settings.media_proxy:
            return [host]
        if not addresses:
            raise _Refusal(f"the host {host[:100]} was not found")
        return addresses


async def _read(response: httpx.Response, param: str, allowance: _Allowance) -> bytes:
    if response.status_code != 200:
        raise _Refusal(f"its server answered with the status {response.status_code}")
    if response.headers.get("content-encoding", "identity").lower() in ("gzip", "deflate", "br", "zstd"):
        raise _Refusal("its server compressed the file, though it was asked not to")
    allowance.require(int(response.headers.get("content-length", 0)), param)
    pieces = []
    async for piece in response.aiter_raw():
        allowance.require(len(piece), param)
        allowance.used += len(piece)
        charge_bytes(len(piece))
        pieces.append(piece)
    return b"".join(pieces)
