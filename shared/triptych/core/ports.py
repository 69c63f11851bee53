"""Addresses to listen on, and to call."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable

from triptych.core.errors import StartupError

Resolver = Callable[[str], Awaitable[list[str]]]
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def system_resolver(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable_host(host: str) -> str:
    """The host to call, from this machine, to reach a server that listens on `host`."""
    return _LOOPBACK_FOR.get(host, host)


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} is in use on {host}; free it, or choose another with {flag}"
            ) from None
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {error.strerror or error}"
        ) from None
