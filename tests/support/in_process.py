"""The three stages joined by plain calls, so that a test can set any capacity and see every step."""

from dataclasses import replace

import torch

from support.engines import run_orders
from support.recordings import samples_of
from triptych.core.cache_spec import blocks_for
from triptych.core.settings import Settings
from triptych.decoder.engine import Engine
from triptych.decoder.execution.runner import Order
from triptych.decoder.scheduling.capacity import Capacity
from triptych.models.registry import open_family
from triptych.tokenizer.loading import load_served_model
from triptych.v1.inference_pb2 import GenerateRequest, SamplingParams
from triptych.v1.transcription_pb2 import TranscriptionConfig

MAX_STEP_TOKENS = 512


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
        orders = [(Order(job.prompt, job.sampling), job.media) for job in jobs]
        return run_orders(engine or self.engine(), orders, self.embeddings)

    def tokens(self, jobs, engine=None):
        return [outcome.tokens for outcome in self.run(jobs, engine)]
