"""Tracks which media embeddings each request waits for, and bounds how many the decoder holds."""

from dataclasses import dataclass, field

from triptych.decoder.scheduling.request import EngineRequest


@dataclass
class _Reservation:
    """The room that one request holds for embeddings, and the state of its spans."""

    num_tokens: int
    requested_spans: set[int] = field(default_factory=set)
    missing_spans: set[int] = field(default_factory=set)
    """The requested spans whose embeddings have not arrived yet."""


class EmbeddingManager:
    """Holds the requests that wait for embeddings, so that they block nobody in the waiting queue.

    A request reserves room for all its spans at once, so no two requests can each wait for the other's room.
    """

    def __init__(self, max_tokens: int) -> None:
        self.num_reserved_tokens = 0
        self._max_tokens = max_tokens
        self._reservations: dict[int, _Reservation] = {}
        # Both map a request to the spans that it needs, in order of arrival.
        self._waiting_for_room: dict[EngineRequest, set[int]] = {}
        self._ready_to_fetch: dict[EngineRequest, set[int]] = {}

    def has_embeddings(self, request: EngineRequest, spans: set[int]) -> bool:
        """Whether the embeddings of all these spans have arrived."""
        reservation = self._reservations.get(request.request_id)
        if not reservation:
            return not spans
        return spans <= reservation.requested_spans - reservation.missing_spans

    def wait_for(self, request: EngineRequest, spans: set[int]) -> None:
        """Keeps the request here until `mark_received` has been called for each span that it lacks."""
        if request.request_id in self._reservations:
            self._ready_to_fetch[request] = spans
        else:
            self._waiting_for_room[request] = spans

    def take_spans_to_fetch(self) -> dict[int, list[int]]:
        """Reserves room for as many requests as fit, and returns the spans to fetch for each request id."""
        while self._waiting_for_room:
            request = next(iter(self._waiting_for_room))
            num_tokens = sum(span.num_embeds for span in request.prompt.spans)
            # One request alone may exceed the limit, or it could never run.
            if self._reservations and self.num_reserved_tokens + num_tokens > self._max_tokens:
                break
            self.num_reserved_tokens += num_tokens
            self._reservations[request.request_id] = _Reservation(num_tokens)
            self._ready_to_fetch[request] = self._waiting_for_room.pop(request)

        spans_to_fetch = {}
        for request, spans in self._ready_to_fetch.items():
            reservation = self._reservations[request.request_id]
            reservation.missing_spans = spans - reservation.requested_spans
            reservation.requested_spans |= spans
            spans_to_fetch[request.request_id] = sorted(reservation.missing_spans)
        self._ready_to_fetch.clear()
        return spans_to_fetch

    def is_missing(self, request: EngineRequest, span: int) -> bool:
        """Whether a span's embeddings have been asked for and have not arrived."""
        reservation = self._reservations.get(request.request_id)
        return reservation is not None and span in reservation.missing_spans

    def mark_received(self, request: EngineRequest, span: int) -> bool:
        """Notes that a span's embeddings have arrived. Returns whether the request now has all it needs."""
        missing_spans = self._reservations[request.request_id].missing_spans
        missing_spans.remove(span)
        return not missing_spans

    def free(self, request: EngineRequest) -> None:
        """Releases the request's reservation, if it has one, and stops waiting for its embeddings."""
        self._ready_to_fetch.pop(request, None)
        self._waiting_for_room.pop(request, None)
        if reservation := self._reservations.pop(request.request_id, None):
            self.num_reserved_tokens -= reservation.num_tokens
