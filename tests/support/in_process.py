"""The three stages joined by plain calls, so that a test can set any limit and see every step."""

import functools
from dataclasses import replace

from support.encoding import InProcessEncoder
from support.engines import run_requests
from support.tokenizing import InProcessTokenizer, inputs_of
from triptych.core.settings import Settings
from triptych.decoder.engine import Engine
from triptych.decoder.loading import make_scheduler_config
from triptych.models.registry import open_family


class Stages:
    def __init__(self, folder, kernels, **settings):
        self._settings = Settings(str(folder), max_num_batched_tokens=512, max_num_seqs=16, **settings)
        self._kernels = kernels
        self._embeddings = {}
        self._encoders = {}
        self.family = open_family(self._settings)
        self.block_size = kernels.block_size

    # Each stage is loaded at first use, since many tests need only one.

    @functools.cached_property
    def tokenizer(self):
        return InProcessTokenizer(self.family, self._settings)

    @functools.cached_property
    def encoder(self):
        return InProcessEncoder(self.family, self._kernels)

    @functools.cached_property
    def model(self):
        return self.family.load_language_model(self._kernels, self.family.max_step_tokens(self._settings))

    def chat(self, *arguments, **options):
        return self.tokenizer.chat(*arguments, **options)

    def transcription(self, *arguments, **options):
        return self.tokenizer.transcription(*arguments, **options)

    def embeddings(self, item):
        if item.key not in self._embeddings:
            if item.modality not in self._encoders:
                encoder = InProcessEncoder(self.family, self._kernels, modality=item.modality)
                self._encoders[item.modality] = encoder
            self._embeddings[item.key] = self._encoders[item.modality].encode(inputs_of(item))
        return self._embeddings[item.key]

    def engine(self, **config_changes):
        config = make_scheduler_config(self.model, self._settings, num_blocks=16384 // self.block_size)
        return Engine(self.model, replace(config, **config_changes))

    def blocks_needed(self, request):
        config = make_scheduler_config(self.model, self._settings, num_blocks=0)
        return config.num_blocks_needed(len(request.prompt.token_ids) + request.sampling.max_tokens)

    def run(self, requests, engine=None, **options):
        """Starts all the requests at once, and returns their results."""
        return run_requests(engine or self.engine(), requests, self.embeddings, **options)

    def tokens(self, requests, engine=None, **options):
        return [result.tokens for result in self.run(requests, engine, **options)]
