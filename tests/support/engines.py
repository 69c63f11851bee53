"""Drives an engine by plain calls."""

import itertools
from dataclasses import dataclass, field

_ids = itertools.count()


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    spans_asked: int = 0
    error: Exception | None = None


def run_orders(engine, orders, embed=lambda embeddings: embeddings):
    """Starts all at once. Each is an order and, for each of its spans, what `embed` takes."""
    by_id = {next(_ids): each for each in orders}
    outcomes = {request_id: Outcome() for request_id in by_id}
    for request_id, (order, _) in by_id.items():
        engine.add(request_id, order)
    while engine.scheduler.requests:
        plan = engine.scheduler.schedule()
        assert plan.chunks or plan.wanted_spans, "requests wait, but nothing happens"
        if plan.chunks:
            events = engine.run(plan)
            for progress in events.progress:
                outcomes[progress.request_id].tokens.append(progress.token)
                outcomes[progress.request_id].logprobs.append(progress.logprobs and progress.logprobs.chosen)
                outcomes[progress.request_id].cached_tokens = progress.cached_tokens
            for request_id, error in events.failures.items():
                outcomes[request_id].error = error
        for request_id, spans in plan.wanted_spans.items():
            for span in spans:
                outcomes[request_id].spans_asked += 1
                engine.supply(request_id, span, embed(by_id[request_id][1][span]))
    assert engine.counters()["used_blocks"] == engine.counters()["embedding_tokens"] == 0
    return list(outcomes.values())
