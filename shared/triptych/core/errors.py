"""The errors of startup and of requests. Each request error maps to one gRPC and one HTTP status."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

RETRY_SECONDS = 1
"""The delay suggested to a rejected client, in HTTP's `Retry-After` and gRPC's `RetryInfo`."""


class StartupError(Exception):
    """A service cannot start. The operator sees only the message, so the message must name the cause."""


class RequestError(Exception):
    """One request failed. `param` is the path of the field at fault, such as `messages[0].content[1]`."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InvalidRequest(RequestError):
    """The request can never succeed as it was sent."""


class TooLarge(RequestError):
    """The request has more bytes than the server allows."""


class Unauthenticated(RequestError):
    """The request has no valid API key."""


class NotFound(RequestError):
    """The request names a model that this server does not serve."""


class Overloaded(RequestError):
    """A queue is full. The same request may succeed later."""


class Unavailable(RequestError):
    """A stage that the request needs is starting, down or not configured."""


class ReplicaLost(Unavailable):
    """A replica died or hung during a call, so the request may fail over to another replica."""

    is_marked_down = False
    """Whether the lost replica has already been marked as down."""
    is_only_suspect = False
    """Whether the replica had accepted the call, and had no call of any other request."""


class DeadlineExceeded(RequestError):
    """The client's deadline passed before the request finished."""


class InternalError(RequestError):
    """The request failed through a fault of the server."""


HTTP_STATUSES: dict[type[RequestError], int] = {
    InvalidRequest: 400,
    Unauthenticated: 401,
    NotFound: 404,
    TooLarge: 413,
    Overloaded: 429,
    InternalError: 500,
    Unavailable: 503,
    ReplicaLost: 503,
    DeadlineExceeded: 504,
}


def invalid(param: str, problem: str) -> InvalidRequest:
    """Builds an `InvalidRequest` whose message starts with `param`, for clients that show only messages."""
    return InvalidRequest(f"{param}: {problem}", param)


def unexpected(error: BaseException) -> InternalError:
    """Builds the error that a client gets for a bug. It omits the message, which may quote a request."""
    return InternalError(f"an unexpected {type(error).__name__}; the server's log has more")


def prompt_too_long(param: str, num_tokens: str, context_length: int) -> InvalidRequest:
    """Builds the refusal of a prompt of `num_tokens`, such as "at least 9000", that does not fit."""
    return invalid(
        param,
        f"the prompt has {num_tokens} tokens, and the model's maximum context length is "
        f"{context_length} tokens, for the prompt and the answer together",
    )


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees the frames that a handled error and its causes hold.

    They are often part of a cycle, which would keep a large request in memory until the next full collection.
    """
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


@contextmanager
def renaming_params(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrites the `param` of request errors raised in the block, so that they name the client's field.

    `names` maps a field's name in a later stage to its name in the request that the client sent.
    """
    try:
        yield
    except RequestError as error:
        if error.param is None or error.param not in names:
            raise
        client_param = names[error.param]
        problem = error.message.removeprefix(f"{error.param}: ")
        raise type(error)(f"{client_param}: {problem}", client_param) from None
