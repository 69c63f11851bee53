"""Bounds the memory of the inputs that the encoder holds, and shares it fairly between requests."""

import asyncio
import bisect
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from triptych.core.fair_queue import FairQueue


@dataclass(eq=False)
class Reservation:
    """One item's claim to memory for its inputs, and its place in the order of encoding."""

    request_id: str
    num_bytes: int
    finish_time: float
    """The item's virtual finish time in the `FairQueue`. Items are admitted and encoded in this order."""
    is_granted: asyncio.Event = field(default_factory=asyncio.Event)


class InputBudget:
    """Makes items wait for memory before their inputs are fetched.

    An item may take half of the memory that is free, so there is always room for a smaller one. If its
    request holds memory already, it may take only a quarter, which leaves room for other requests' items
    of its size. One item at a time is admitted beyond the budget, so that an item of any size gets its turn.
    """

    def __init__(self, max_bytes: int) -> None:
        self._num_free_bytes = max_bytes
        self._over_budget: Reservation | None = None
        self._num_items_by_request: Counter[str] = Counter()
        self._waiting: list[Reservation] = []
        self._fair_queue = FairQueue()

    async def reserve(self, request_id: str, num_bytes: int) -> Reservation:
        """Waits until an item's inputs may be fetched. The caller must `release` the result."""
        # A tower's work grows with its input, so the bytes also stand for the item's cost.
        finish_time = self._fair_queue.add(request_id, num_bytes)
        reservation = Reservation(request_id, num_bytes, finish_time)
        bisect.insort(self._waiting, reservation, key=attrgetter("finish_time"))
        self._grant_waiting()
        try:
            await reservation.is_granted.wait()
        except asyncio.CancelledError:
            self.release(reservation, was_encoded=False)
            raise
        return reservation

    def release(self, reservation: Reservation, *, was_encoded: bool) -> None:
        """Gives an item's memory, or its place among the waiting items, to others."""
        if was_encoded:
            self._fair_queue.advance(reservation.num_bytes)
        else:
            self._fair_queue.cancel(reservation.request_id, reservation.num_bytes)
        if not reservation.is_granted.is_set():
            self._waiting.remove(reservation)
            return

        self._num_items_by_request -= Counter([reservation.request_id])
        if reservation is self._over_budget:
            self._over_budget = None
        else:
            self._num_free_bytes += reservation.num_bytes
        self._grant_waiting()

    def _grant_waiting(self) -> None:
        self._waiting = [reservation for reservation in self._waiting if not self._try_grant(reservation)]

    def _try_grant(self, reservation: Reservation) -> bool:
        """Gives an item its memory if the rules allow that now. Returns whether they did."""
        is_first_of_request = reservation.request_id not in self._num_items_by_request
        max_bytes = self._num_free_bytes // (2 if is_first_of_request else 4)
        if reservation.num_bytes <= max_bytes:
            self._num_free_bytes -= reservation.num_bytes
        elif is_first_of_request and self._over_budget is None:
            self._over_budget = reservation
        else:
            return False
        self._num_items_by_request[reservation.request_id] += 1
        reservation.is_granted.set()
        return True
