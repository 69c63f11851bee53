"""Fetching media, with a stubbed resolver and servers on loopback."""

import asyncio
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

import pytest

from triptych.core.errors import InvalidRequest, TooLarge
from triptych.core.settings import Settings
from triptych.tokenizer.media.address_policy import AddressPolicy
from triptych.tokenizer.media.fetcher import MediaFetcher
from triptych.v1.content_pb2 import Image

DNS = {"good.test": ["127.0.0.1"], "inner.test": ["127.0.0.2"], "mixed.test": ["127.0.0.1", "127.0.0.2"]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        url = urlsplit(self.path)
        status, headers = {
            "/to": (302, {"Location": unquote(url.query)}),
            "/loop": (302, {"Location": "/loop"}),
            "/missing": (404, {}),
            "/huge": (200, {"Content-Length": "999999999"}),
            "/compressed": (200, {"Content-Encoding": "gzip"}),
        }.get(url.path, (200, {}))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"x" * 3000 if url.path == "/long" else b"image")
        if url.path == "/slow":
            self.server.finished.wait(30)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as forbidden:
        # The test owns the address that must be refused, so a broken check cannot reach another program.
        forbidden.bind(("127.0.0.2", server.server_port))
        server.requests = []
        server.finished = threading.Event()
        server.url = f"http://good.test:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.finished.set()
        server.shutdown()


async def resolve(host):
    if host.startswith("127."):
        return [host]
    return DNS.get(host, [])


async def fetch(*urls, resolver=resolve, **changes):
    settings = Settings(**{"allowed_media_networks": ("127.0.0.1/32",), "max_request_bytes": 4096} | changes)
    sources = {f"part{index}": Image(url=url) for index, url in enumerate(urls)}
    await MediaFetcher(settings, resolver).fetch_all(sources)
    return [source.data for source in sources.values()]


@pytest.mark.parametrize(
    "addresses",
    [
        "127.0.0.1 0.0.0.0 ::1 ::",
        "10.1.2.3 172.16.0.1 192.168.0.1 100.64.0.1 fd00::1",
        "169.254.1.1 fe80::1 224.0.0.1 ff02::1 255.255.255.255",
        "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1",
    ],
    ids=["loopback", "private", "link", "wrapped"],
)
def test_the_policy_allows_no_private_address(addresses):
    assert not any(map(AddressPolicy(Settings()).allows_address, addresses.split()))


def test_the_policy_allows_public_addresses():
    public = [ip_address(11 << 24), ip_address(0x2600 << 112), ip_address(0xFFFF << 32 | 11 << 24)]
    assert all(AddressPolicy(Settings()).allows_address(str(address)) for address in public)


async def test_loopback_is_refused_by_default_and_never_called(site):
    for url in (site.url, f"http://127.0.0.1:{site.server_port}"):
        with pytest.raises(InvalidRequest, match=r"^part0: .*--allowed-media-networks"):
            await fetch(url, allowed_media_networks=())
    assert not site.requests


async def test_redirects_are_followed_and_the_name_is_kept(site):
    assert await fetch(f"{site.url}/to?/to?/a", site.url.upper()) == [b"image"] * 2
    assert {host for host, _ in site.requests} == {f"good.test:{site.server_port}"}


async def test_the_address_that_was_checked_is_the_one_connected_to(site):
    answers = [["127.0.0.2"], ["127.0.0.1"]]

    async def rebinding(_):
        return answers.pop()

    assert await fetch(site.url, resolver=rebinding) == [b"image"]
    assert answers == [["127.0.0.2"]]


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("/to?http://inner.test:PORT/", "private or local"),
        ("/to?http://mixed.test:PORT/", "private or local"),
        ("/to?http://nowhere.test/", "not found"),
        ("/to?file:///image.png", "http or https"),
        ("/loop", "more than 3 times"),
        ("/missing?secret", "status 404"),
        ("/compressed", "compressed"),
    ],
)
async def test_a_bad_url_is_refused_without_being_quoted(site, path, problem):
    with pytest.raises(InvalidRequest, match=problem) as error:
        await fetch(site.url + path.replace("PORT", str(site.server_port)))
    assert path not in error.value.message


async def test_time_and_size_are_bounded(site):
    with pytest.raises(InvalidRequest, match="--media-fetch-timeout"):
        await fetch(f"{site.url}/slow", media_fetch_timeout=0.1)
    assert await fetch(f"{site.url}/long") == [b"x" * 3000]
    for paths in (["/huge"], ["/long", "/long"]):
        with pytest.raises(TooLarge, match="--max-request-bytes"):
            await fetch(*(site.url + path for path in paths))


async def test_slow_urls_on_every_shared_connection_do_not_hold_up_another_request(site, monkeypatch):
    monkeypatch.setattr("triptych.tokenizer.media.fetcher._MAX_SHARED_CONNECTIONS", 2)
    fetcher = MediaFetcher(
        Settings(allowed_media_networks=("127.0.0.1/32",), media_fetch_timeout=30), resolve
    )
    slow = asyncio.create_task(fetcher.fetch_all({name: Image(url=f"{site.url}/slow") for name in "abcde"}))
    sources = {name: Image(url=f"{site.url}/image") for name in "abc"}
    async with asyncio.timeout(10):
        while len(site.requests) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await fetcher.fetch_all(sources)
    assert [source.data for source in sources.values()] == [b"image"] * 3
    assert [path for _, path in site.requests].count("/slow") == 3
    slow.cancel()


async def test_allowed_domains_bind_redirects_too(site):
    only_good = {"allowed_media_domains": ("good.test",)}
    assert await fetch(site.url, **only_good) == [b"image"]
    with pytest.raises(InvalidRequest, match="--allowed-media-domains"):
        await fetch(f"{site.url}/to?http://127.0.0.1:{site.server_port}/", **only_good)


async def test_a_proxy_gets_names_that_only_it_knows_but_no_private_ones(site):
    proxy = {"media_proxy": f"http://127.0.0.1:{site.server_port}"}
    assert await fetch("http://far.test/a", **proxy) == [b"image"]
    with pytest.raises(InvalidRequest, match="private or local"):
        await fetch("http://inner.test/a", **proxy)
    assert site.requests == [("far.test", "http://far.test/a")]
