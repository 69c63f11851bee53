"""The default address, TLS credentials and call metadata of `Client` and `AsyncClient`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"
_REQUEST_ID = re.compile(r"[\w.:/+=@;-]{0,128}", re.ASCII)
"""A server replaces any other id."""

CaFile = str | os.PathLike[str] | None
"""The path of a PEM file with the certificates to trust, or None."""


def channel_credentials(*, tls: bool, ca_file: CaFile) -> grpc.ChannelCredentials | None:
    """Returns the TLS credentials for a channel, or None for a channel without TLS."""
    if ca_file:
        return grpc.ssl_channel_credentials(Path(ca_file).read_bytes())
    return grpc.ssl_channel_credentials() if tls else None


def api_key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """Returns the call metadata that sends `api_key` as a bearer token, which is empty without a key."""
    if not api_key:
        return ()
    key = api_key.strip()
    # gRPC would refuse such a key with a message that quotes it.
    if not (key.isascii() and key.isprintable()):
        raise ValueError("api_key must be printable ASCII")
    return (("authorization", f"Bearer {key}"),)


def with_context(
    metadata: tuple[tuple[str, str], ...], request_id: str, trace_context: Mapping[str, str]
) -> tuple[tuple[str, str], ...]:
    """Returns call metadata with a request id and a trace context in place of any that it has."""
    if not _REQUEST_ID.fullmatch(request_id):
        raise ValueError("request_id must be up to 128 letters, digits and any of _.:/+=@;-")
    added = {name.lower(): value for name, value in trace_context.items()} | {"x-request-id": request_id}
    for name, value in added.items():
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"{name} must be printable ASCII")
    return tuple((dict(metadata) | {name: value for name, value in added.items() if value}).items())
