"""The default address, TLS credentials and API key metadata of `Client` and `AsyncClient`."""

import os
from pathlib import Path

import grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"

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
