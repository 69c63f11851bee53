"""Retries calls of huggingface_hub that fail for a passing reason.

The library retries neither the lookup of a revision, nor a header read, nor a download that gets a 5xx. Where
it does retry, it waits for however long the server says. So busy responses are taken out of its hands here,
and all have one bound. It still resumes a download that breaks off by itself.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_RETRIES = 5
_MAX_CONNECTION_RETRIES = 3
"""Retries when the hub gives no answer. There are fewer, so that a machine without a network says so soon."""
_MAX_WAIT_SECONDS = 600
"""The most that one call waits between its attempts, in all. The hub's rate limits last up to 300 s."""
_CONNECTION_ERRORS = (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError)


class HubBusyError(Exception):
    """The hub answered with 408, 429 or a 5xx. `retry_after` is the wait that it asked for, in seconds."""

    def __init__(self, status: int, retry_after: float | None) -> None:
        advice = f" and asked for a wait of {retry_after:.0f} s" if retry_after else ""
        super().__init__(f"the hub answered {status}{advice}")
        self.retry_after = retry_after


def with_retries(call: Callable[[], T], action: str) -> T:
    """Returns `call()`, trying again while the hub is busy or unreachable. `action` names it in the log."""
    waited = 0.0
    num_retries = 0
    while True:
        try:
            with _hub_client_hooks():
                return call()
        except Exception as error:
            cause = transient_cause(error)
            max_retries = _MAX_RETRIES if isinstance(cause, HubBusyError) else _MAX_CONNECTION_RETRIES
            retry_after = cause.retry_after if isinstance(cause, HubBusyError) else None
            delay = 2.0**num_retries if retry_after is None else retry_after
            if cause is None or num_retries >= max_retries or waited + delay > _MAX_WAIT_SECONDS:
                raise
            message = "%s failed (%s); retry %d of %d in %.0f s"
            logger.warning(message, action, cause, num_retries + 1, max_retries, delay)
        time.sleep(delay)
        waited += delay
        num_retries += 1


def transient_cause(error: BaseException) -> BaseException | None:
    """Returns the busy response or the connection error behind an error, or None if it has another cause."""
    if isinstance(error, (HubBusyError, *_CONNECTION_ERRORS)):
        return error
    return transient_cause(error.__cause__) if error.__cause__ else None


def is_unreachable(error: BaseException) -> bool:
    """Returns whether an error comes from failing to connect at all, as on a machine without a network."""
    return isinstance(transient_cause(error), httpx2.ConnectError | httpx2.ConnectTimeout)


@contextmanager
def _hub_client_hooks() -> Iterator[None]:
    """Makes the library's requests in the block time out, and raise `HubBusyError` for a busy response."""
    hooks = get_session().event_hooks
    hooks["request"].append(_set_timeout)
    hooks["response"].append(_raise_if_busy)
    try:
        yield
    finally:
        hooks["request"].remove(_set_timeout)
        hooks["response"].remove(_raise_if_busy)


def _set_timeout(request: httpx2.Request) -> None:
    """Gives a timeout to a request that has none, as the library's lookups do not."""
    if not any(request.extensions.get("timeout", {}).values()):
        request.extensions["timeout"] = httpx2.Timeout(constants.HF_HUB_ETAG_TIMEOUT).as_dict()


def _raise_if_busy(response: httpx2.Response) -> None:
    if response.status_code in (408, 429) or response.is_server_error:
        raise HubBusyError(response.status_code, _retry_after(response.headers))


def _retry_after(headers: httpx2.Headers) -> float | None:
    """Returns the seconds to wait, from `Retry-After` (seconds or a date) or else the hub's `RateLimit`."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0.0)
    rate_limit = parse_ratelimit_headers(headers)
    return rate_limit.reset_in_seconds if rate_limit and not rate_limit.remaining else None
