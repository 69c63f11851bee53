"""Helpers to resolve host names, format addresses and open listening sockets."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from triptych.core.errors import StartupError

Resolver = Callable[[str], Awaitable[list[str]]]
"""A function that resolves a host name to its IP addresses."""

_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_PORT_SEARCH_TRIES = 100


async def system_resolver(host: str) -> list[str]:
    """Resolves `host` with `getaddrinfo`, and returns its distinct IP addresses in order."""
    entries = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [str(socket_address[0]) for *_, socket_address in entries]
    return list(dict.fromkeys(addresses))


def join_address(host: str, port: int) -> str:
    """Formats `HOST:PORT`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable_host(host: str) -> str:
    """Returns the host that a client on this machine connects to, for a server that listens on `host`."""
    return _WILDCARD_TO_LOOPBACK.get(host, host)


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Opens a listening TCP socket, or raises `StartupError`. A busy port's message suggests `flag`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} is in use on {host}; free it, or choose another with {flag}"
        else:
            message = f"cannot listen on {join_address(host, port)}: {error.strerror or error}"
        raise StartupError(message) from None


def find_free_ports(host: str, count: int) -> int:
    """Returns the first of `count` consecutive ports that are free now."""
    for _ in range(_PORT_SEARCH_TRIES):
        with suppress(OSError, OverflowError), ExitStack() as sockets:
            first_port: int = sockets.enter_context(socket.create_server((host, 0))).getsockname()[1]
            for offset in range(1, count):
                sockets.enter_context(socket.create_server((host, first_port + offset)))
            return first_port
    raise StartupError(f"cannot find {count} free ports in a row on {host}")
