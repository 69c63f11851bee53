"""Lets blocking work on a thread notice that its caller has been cancelled."""

import asyncio
import threading
from contextvars import ContextVar

cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)
"""The event that a thread pool sets when the caller of the current job is cancelled."""


def raise_if_cancelled() -> None:
    """Ends the current job if its caller has been cancelled. Long jobs call it between their steps."""
    event = cancel_event.get()
    if event is not None and event.is_set():
        # This is no `Exception`, so it passes the handlers of libraries and of decoding errors.
        raise asyncio.CancelledError
