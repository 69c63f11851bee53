"""The TLS certificate that the gateway and the tokenizer serve with."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from triptych.core.errors import StartupError
from triptych.core.settings import Settings


@dataclass(frozen=True)
class Certificate:
    """The paths of a PEM certificate chain and of its private key, which may be the same file."""

    chain_file: str
    key_file: str

    @classmethod
    def from_settings(cls, settings: Settings) -> Self | None:
        """Returns the certificate that the settings name, or None if TLS is off.

        The files are loaded once here, so that bad ones raise `StartupError` before any client connects.
        """
        if not settings.ssl_certfile:
            if settings.ssl_keyfile:
                raise StartupError("--ssl-keyfile needs --ssl-certfile")
            return None
        chain_file = settings.ssl_certfile
        key_file = settings.ssl_keyfile or chain_file
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(chain_file, key_file, password=_reject_encrypted_key)
        except OSError as error:
            raise StartupError(
                f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key ({error})"
            ) from None
        return cls(chain_file=chain_file, key_file=key_file)

    def key_and_chain(self) -> tuple[bytes, bytes]:
        """Reads the private key and the certificate chain, in the order that gRPC takes them."""
        return Path(self.key_file).read_bytes(), Path(self.chain_file).read_bytes()


def _reject_encrypted_key() -> NoReturn:
    raise StartupError("--ssl-keyfile: the key is encrypted; give one without a password")
