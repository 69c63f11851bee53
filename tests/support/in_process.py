"""The three stages joined by plain calls, so that a test can set any capacity and see every step."""

from dataclasses import replace

import torch

from support.engines import run_orders
from support.tokenizing import InProcessTokenizer, inputs_of
from triptych.core.kv_cache_spec import cdiv
from triptych.core.settings import Settings
from triptych.decoder.engine import Engine
from triptych.decoder.execution.runner import Order
from triptych.decoder.scheduling.capacity import Capacity
from triptych.models.registry import open_family

MAX_STEP_TOKENS = 512


class Stages:
    def __init__(self, folder, kernels, **settings):
        self.family = open_family(Settings(str(folder), **settings))
        self.tokenizer = InProcessTokenizer(self.family, Settings(str(folder), **settings))
        self.chat = self.tokenizer.chat
        self.transcription = self.tokenizer.transcription
        self.model = self.family.load_language_model(kernels, MAX_STEP_TOKENS)
        if self.family.stream_values:
            self.tower = self.family.load_stream_tower(kernels, 2048, streams=3)
        elif self.family.media:
            self.tower = self.family.load_tower(kernels, 2048)
        self.block_size = kernels.block_size
        self.cross_blocks = cdiv(self.model.cache_spec.cross_length, self.block_size)
        self._embeddings = {}

    def embeddings(self, media):
        if media.key not in self._embeddings:
            [array] = inputs_of(media).values()
            batches = torch.from_numpy(array).split(self.tower.max_tiles)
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
            context_length=self.family.context_length,
            embedding_tokens=100_000,
            cross_blocks=self.cross_blocks,
            window=self.model.cache_spec.window,
        )
        return Engine(self.model, replace(capacity, **changes))

    def blocks_needed(self, job):
        return cdiv(len(job.prompt.token_ids) + job.sampling.max_tokens, self.block_size) + self.cross_blocks

    def run(self, jobs, engine=None):
        """Starts all the jobs at once, and returns their outcomes."""
        orders = [(Order(job.prompt, job.sampling), job.media) for job in jobs]
        return run_orders(engine or self.engine(), orders, self.embeddings)

    def tokens(self, jobs, engine=None):
        return [outcome.tokens for outcome in self.run(jobs, engine)]
