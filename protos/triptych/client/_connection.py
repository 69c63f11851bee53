"""How both clients connect."""

import os
from pathlib import Path

import grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"

CaFile = str | os.PathLike[str] | None


def credentials(tls: bool, ca_file: CaFile) -> grpc.ChannelCredentials | None:
    if ca_file:
        return grpc.ssl_channel_credentials(Path(ca_file).read_bytes())
    return grpc.ssl_channel_credentials() if tls else None


def key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
