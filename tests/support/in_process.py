"""The three stages joined by plain calls, so that a test can set any capacity and see every step."""

import itertools
from dataclasses import dataclass, field, replace

import torch

from support.recordings import samples_of
from triptych.core.cache_spec import blocks_for
from triptych.core.settings import Settings
from triptych.decoder.engine import Engine
from triptych.decoder.execution.runner import Order
from triptych.decoder.scheduling.scheduler import Capacity
from triptych.models.registry import open_family
from triptych.tokenizer.served_model import load_served_model
from triptych.v1.inference_pb2 import GenerateRequest, SamplingParams
from triptych.v1.transcription_pb2 import TranscriptionConfig

MAX_STEP_TOKENS = 512


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    spans_asked: int = 0
    error: Exception | None = None


class Stages:
    def __init__(self, folder, kernels, **settings):
        self.family = open_family(Settings(str(folder), **settings))
        self.served = load_served_model(self.family, Settings(str(folder), **settings))
        self.model = self.family.load_language_model(kernels, MAX_STEP_TOKENS)
        if self.family.stream_values:
            self.tower = self.family.load_stream_tower(kernels, 2048, streams=3)
        elif self.family.media:
            self.tower = self.family.load_tower(kernels, 2048)
        self.block_size = kernels.block_size
        self.cross_blocks = blocks_for(self.model.cache_spec.cross_length, self.block_size)
        self._embeddings = {}
        self._ids = itertools.count()

    def chat(self, messages, max_tokens, **sampling):
        sampling = SamplingParams(max_tokens=max_tokens, **{"temperature": 0} | sampling)
        return self.served.questions.read(GenerateRequest(messages=messages, sampling=sampling)).job

    def transcription(self, wav, language, max_tokens, **config):
        speech = self.served.speech
        job = speech.job(speech.task(TranscriptionConfig(language=language or "", **config)), samples_of(wav))
        return replace(job, sampling=replace(job.sampling, max_tokens=max_tokens))

    def embeddings(self, media):
        if media.key not in self._embeddings:
            batches = torch.from_numpy(media.preprocess()).split(self.tower.max_tiles)
            self._embeddings[media.key] = torch.cat([self.tower.encode(each) for each in batches]).flatten(
                0, 1
            )
        return self._embeddings[media.key]

    def engine(self, **changes):
        capacity = Capacity(
            blocks=8192 // self.block_size + 4 * self.cross_blocks,
            block_size=self.block_size,
            step_tokens=MAX_STEP_TOKENS,
            step_requests=16,
            context_length=self.served.context_length,
            embedding_rows=100_000,
            cross_blocks=self.cross_blocks,
            window=self.model.cache_spec.window,
        )
        return Engine(self.model, replace(capacity, **changes))

    def blocks_for(self, job):
        return (
            blocks_for(len(job.prompt.token_ids) + job.sampling.max_tokens, self.block_size)
            + self.cross_blocks
        )

    def run(self, jobs, engine=None):
        """Starts all the jobs at once, and returns their outcomes."""
        engine = engine or self.engine()
        by_id = {next(self._ids): job for job in jobs}
        outcomes = {request_id: Outcome() for request_id in by_id}
        for request_id, job in by_id.items():
            engine.add(request_id, Order(job.prompt, job.sampling))
        while engine.scheduler.requests:
            plan = engine.scheduler.schedule()
            assert plan.chunks or plan.wanted_spans, "requests wait, but nothing happens"
            if plan.chunks:
                events = engine.run(plan)
                for progress in events.progress:
                    outcomes[progress.request_id].tokens.append(progress.token)
                    outcomes[progress.request_id].logprobs.append(
                        progress.logprobs and progress.logprobs.chosen
                    )
                    outcomes[progress.request_id].cached_tokens = progress.cached_tokens
                for request_id, error in events.failures.items():
                    outcomes[request_id].error = error
            for request_id, spans in plan.wanted_spans.items():
                for span in spans:
                    outcomes[request_id].spans_asked += 1
                    engine.supply(request_id, span, self.embeddings(by_id[request_id].media[span]))
        assert engine.counters()["used_blocks"] == engine.counters()["embedding_rows"] == 0
        return list(outcomes.values())

    def tokens(self, jobs, engine=None):
        return [outcome.tokens for outcome in self.run(jobs, engine)]
