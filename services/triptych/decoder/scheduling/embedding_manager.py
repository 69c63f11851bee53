"""Tracks which media embeddings each request waits for, and bounds how many the decoder holds."""

from dataclasses import dataclass, field
from operator import attrgetter

from triptych.decoder.scheduling.request import EngineRequest


@dataclass
class _Reservation:
    """The state of the spans of a request that holds room for their embeddings."""

    requested_spans: set[int] = field(default_factory=set)
    missing_spans: set[int] = field(default_factory=set)
    """The requested spans whose embeddings have not arrived yet."""


class EmbeddingManager:
    """Holds the requests that wait for embeddings, so that they block nobody in the waiting queue.

    A request reserves room for all its spans at once, so no two requests can each wait for the other's room.
    It may take half of the room that is free, so there is always some for a smaller one. If its parent holds
    room already, it may take only a quarter. One request at a time may reserve any amount beyond the budget.
    """

    def __init__(self, max_tokens: int) -> None:
        self.num_reserved_tokens = 0
        """The room that all requests hold, the one beyond the budget included."""
        self._num_free_tokens = max_tokens
        self._reservations: dict[EngineRequest, _Reservation] = {}
        self._over_budget: EngineRequest | None = None
        # Both map a request to the spans that it needs.
        self._waiting_for_room: dict[EngineRequest, set[int]] = {}
        self._ready_to_fetch: dict[EngineRequest, set[int]] = {}
        # Most steps change neither the queue nor the free room, and need not look through the queue.
        self._has_changed = False

    def has_embeddings(self, request: EngineRequest, span_indices: set[int]) -> bool:
        """Whether the embeddings of all these spans have arrived."""
        reservation = self._reservations.get(request)
        if not reservation:
            return not span_indices
        return span_indices <= reservation.requested_spans - reservation.missing_spans

    def wait_for(self, request: EngineRequest, span_indices: set[int]) -> None:
        """Keeps the request here until `mark_received` has been called for each span that it lacks."""
        if request in self._reservations:
            self._ready_to_fetch[request] = span_indices
        else:
            self._waiting_for_room[request] = span_indices
            self._has_changed = True

    def take_spans_to_fetch(self) -> dict[int, list[int]]:
        """Reserves room for as many requests as fit, and returns the spans to fetch for each request id."""
        if self._has_changed:
            self._reserve_for_waiting()
            self._has_changed = False

        spans_to_fetch = {}
        for request, span_indices in self._ready_to_fetch.items():
            reservation = self._reservations[request]
            reservation.missing_spans = span_indices - reservation.requested_spans
            reservation.requested_spans |= span_indices
            spans_to_fetch[request.request_id] = sorted(reservation.missing_spans)
        self._ready_to_fetch.clear()
        return spans_to_fetch

    def is_waiting(self, request: EngineRequest) -> bool:
        """Whether the request is here, for room or for embeddings."""
        reservation = self._reservations.get(request)
        is_fetching = bool(reservation and reservation.missing_spans)
        return is_fetching or request in self._waiting_for_room or request in self._ready_to_fetch

    def is_missing(self, request: EngineRequest, span_index: int) -> bool:
        """Whether a span's embeddings have been asked for and have not arrived."""
        reservation = self._reservations.get(request)
        return reservation is not None and span_index in reservation.missing_spans

    def mark_received(self, request: EngineRequest, span_index: int) -> bool:
        """Notes that a span's embeddings have arrived. Returns whether the request now has all it needs."""
        missing_spans = self._reservations[request].missing_spans
        missing_spans.remove(span_index)
        return not missing_spans

    def free(self, request: EngineRequest) -> None:
        """Releases the request's reservation, if it has one, and stops waiting for its embeddings."""
        self._ready_to_fetch.pop(request, None)
        self._waiting_for_room.pop(request, None)
        if not self._reservations.pop(request, None):
            return
        self._has_changed = True
        self.num_reserved_tokens -= request.num_embeds
        if request is self._over_budget:
            self._over_budget = None
        else:
            self._num_free_tokens += request.num_embeds

    def _reserve_for_waiting(self) -> None:
        """Gives room to the waiting requests that fit, oldest first, so a preempted one keeps its place."""
        holding_parents = {request.parent_id for request in self._reservations}
        too_large = []
        for request in sorted(self._waiting_for_room, key=attrgetter("request_id")):
            max_tokens = self._num_free_tokens // (4 if request.parent_id in holding_parents else 2)
            if request.num_embeds > max_tokens:
                too_large.append(request)
                continue
            self._num_free_tokens -= request.num_embeds
            self._reserve(request)
            holding_parents.add(request.parent_id)
        if too_large and not self._over_budget:
            # The oldest whose parent holds no room, or else the oldest.
            self._over_budget = min(too_large, key=lambda request: request.parent_id in holding_parents)
            self._reserve(self._over_budget)

    def _reserve(self, request: EngineRequest) -> None:
        self.num_reserved_tokens += request.num_embeds
        self._reservations[request] = _Reservation()
        self._ready_to_fetch[request] = self._waiting_for_room.pop(request)
