"""The ways a request or a start can fail. Each kind has one gRPC status and one HTTP status."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

RETRY_SECONDS = 1
"""What a caller that was turned away is told to wait."""


class StartupError(Exception):
    """A service cannot start. The message is all that the operator sees, so it names the cause."""


class RequestError(Exception):
    """One request failed. `param` is the path of the field at fault, such as `messages[0].content[1]`."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InvalidRequest(RequestError):
    """It can never succeed as sent."""


class TooLarge(RequestError):
    """It has more bytes than a request may."""


class Unauthenticated(RequestError):
    """It lacks the server's key."""


class NotFound(RequestError):
    """It names a model that is not served here."""


class Overloaded(RequestError):
    """A queue is full; the same request may succeed later."""


class Unavailable(RequestError):
    """A stage that it needs is starting, gone or not configured."""


class ReplicaLost(Unavailable):
    """A replica died or froze during a call, which another could take over."""

    is_noted = False
    """That replica has been marked as down."""


class DeadlineExceeded(RequestError):
    """The caller's deadline passed."""


class InternalError(RequestError):
    """The fault is the server's."""


def invalid(param: str, problem: str) -> InvalidRequest:
    """An error whose message starts with the field's name, for clients that show only the message."""
    return InvalidRequest(f"{param}: {problem}", param)


@contextmanager
def renaming_params(names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors name the field that the caller sent, where a later stage knows it by another name."""
    try:
        yield
    except RequestError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        raise type(error)(f"{name}: {error.message.removeprefix(f'{error.param}: ')}", name) from None
