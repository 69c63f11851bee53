"""Drives an engine by plain calls."""

import itertools
from dataclasses import dataclass, field

from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.request import EngineRequest, PromptOutput

_request_ids = itertools.count()


@dataclass
class Request:
    """A request that needs no tokenizer. `media` has each span's embeddings."""

    prompt: Prompt
    sampling: SamplingParams
    media: tuple = ()
    prompt_output: PromptOutput | None = None


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    num_fetched_spans: int = 0
    num_outputs: int = 0
    prompt_output: list | None = None
    error: Exception | None = None

    @property
    def prompt_logprobs(self):
        return [position.chosen for position in self.prompt_output]


def run_requests(engine, requests, embed=lambda embeddings: embeddings, before_step=lambda: None):
    """Starts all requests at once and runs them to their end. `embed` turns a media item into embeddings."""
    by_id = {next(_request_ids): request for request in requests}
    results = {request_id: Result() for request_id in by_id}
    for request_id, request in by_id.items():
        prompt_output = getattr(request, "prompt_output", None)
        engine.add_request(EngineRequest(request_id, request.prompt, request.sampling, prompt_output))

    while engine.scheduler.requests:
        before_step()
        step = engine.scheduler.schedule()
        assert step.scheduled or step.spans_to_fetch or step.preempted_ids, "requests wait for nothing"
        if step.scheduled:
            _record(engine.execute(step), results)
        for request_id, span_indices in step.spans_to_fetch.items():
            for index in span_indices:
                results[request_id].num_fetched_spans += 1
                engine.add_embeddings(request_id, index, embed(by_id[request_id].media[index]))
    assert engine.counters()["used_blocks"] == engine.counters()["embedding_tokens"] == 0
    return list(results.values())


def _record(step_outputs, results):
    for output in step_outputs.outputs:
        result = results[output.request_id]
        result.tokens += output.token_ids
        result.logprobs += [logprobs.chosen for logprobs in output.logprobs]
        result.cached_tokens = output.num_cached_tokens
        result.num_outputs += 1
        if output.get_prompt_output:
            result.prompt_output = list(output.get_prompt_output())
    for request_id, error in step_outputs.errors.items():
        results[request_id].error = error


def preempting(engine, every):
    """A `before_step` that preempts the newest running request every so many steps."""
    steps = itertools.count(1)

    def before_step():
        if next(steps) % every == 0 and len(engine.scheduler.running) > 1:
            engine.scheduler.preempt(engine.scheduler.running[-1])

    return before_step
