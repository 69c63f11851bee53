"""The server's certificate."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from triptych.core.errors import StartupError
from triptych.core.settings import Settings


@dataclass(frozen=True)
class Certificate:
    chain_file: str
    key_file: str

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """None without TLS. Refuses files that would fail at the first connection."""
        if not settings.ssl_certfile:
            if settings.ssl_keyfile:
                raise StartupError("--ssl-keyfile needs --ssl-certfile")
            return None
        certificate = cls(settings.ssl_certfile, settings.ssl_keyfile or settings.ssl_certfile)
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.chain_file, certificate.key_file, _no_password)
        except OSError as error:
            raise StartupError(
                f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key ({error})"
            ) from None
        return certificate

    def key_and_chain(self) -> tuple[bytes, bytes]:
        return Path(self.key_file).read_bytes(), Path(self.chain_file).read_bytes()


def _no_password() -> NoReturn:
    raise StartupError("--ssl-keyfile: the key is encrypted; give one without a password")
