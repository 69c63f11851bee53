"""Holds back requests that lack embeddings, and bounds how many rows the decoder keeps for them."""

from dataclasses import dataclass, field

from triptych.decoder.scheduling.request import Request


@dataclass
class _Share:
    rows: int
    asked: set[int] = field(default_factory=set)
    missing: set[int] = field(default_factory=set)


class MediaGate:
    """A request gets room for all its spans at once, so no two can each wait for the other's room."""

    def __init__(self, max_rows: int) -> None:
        self.rows_held = 0
        self._max_rows = max_rows
        self._shares: dict[int, _Share] = {}
        self._unasked: dict[Request, set[int]] = {}
        self._unfunded: dict[Request, set[int]] = {}

    def lets_pass(self, request: Request, needed: set[int]) -> bool:
        """If not, the request stays here until `supply` has brought the last of `needed`."""
        share = self._shares.get(request.id)
        if needed <= (share.asked if share else set()):
            return True
        (self._unasked if share else self._unfunded)[request] = needed
        return False

    def ask(self) -> dict[int, list[int]]:
        """The spans to fetch, for as many requests as there is room for, in order of arrival."""
        while self._unfunded:
            request = next(iter(self._unfunded))
            rows = sum(span.num_embeds for span in request.prompt.spans)
            if self._shares and self.rows_held + rows > self._max_rows:
                break
            self.rows_held += rows
            self._shares[request.id] = _Share(rows)
            self._unasked[request] = self._unfunded.pop(request)
        wanted = {}
        for request, needed in self._unasked.items():
            share = self._shares[request.id]
            share.missing = needed - share.asked
            share.asked |= needed
            wanted[request.id] = sorted(share.missing)
        self._unasked.clear()
        return wanted

    def awaits(self, request: Request, span: int) -> bool:
        return request.id in self._shares and span in self._shares[request.id].missing

    def supply(self, request: Request, span: int) -> bool:
        """Whether that was the last one missing."""
        missing = self._shares[request.id].missing
        missing.remove(span)
        return not missing

    def release(self, request: Request) -> None:
        self._unasked.pop(request, None)
        self._unfunded.pop(request, None)
        if share := self._shares.pop(request.id, None):
            self.rows_held -= share.rows
