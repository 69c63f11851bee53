"""Completes a request's sampling parameters from the checkpoint's generation config."""

import secrets
from collections.abc import Mapping
from typing import Any

from triptych.core.errors import RequestError, StartupError, invalid
from triptych.core.sampling import SamplingParams
from triptych.v1 import inference_pb2


class SamplingDefaults:
    def __init__(
        self, config: Mapping[str, Any], tokenizer_eos: int | None, vocab_size: int, context: int
    ) -> None:
        self._vocab_size, self._context = vocab_size, context
        self._max_tokens = config.get("max_new_tokens", context)
        # As in vLLM and OpenAI's API, a checkpoint that says nothing is sampled at temperature 1.
        self._values = {
            "temperature": 0.0 if config.get("do_sample") is False else config.get("temperature", 1.0),
            "top_p": config.get("top_p", 1.0),
            "top_k": config.get("top_k", 0),
        }
        ends = config.get("eos_token_id", tokenizer_eos)
        self._end_tokens = frozenset(ends if isinstance(ends, list) else [ends]) - {None}
        try:
            SamplingParams(self._max_tokens, **self._values).validate(vocab_size)
        except (RequestError, TypeError) as error:
            raise StartupError(f"the checkpoint's generation config is unusable: {error}") from None

    def complete(self, asked: inference_pb2.SamplingParams, prompt_tokens: int) -> SamplingParams:
        room = self._context - prompt_tokens
        if asked.max_tokens > room:
            raise invalid(
                "max_tokens",
                f"{asked.max_tokens} and the prompt's {prompt_tokens} exceed the context of {self._context}",
            )
        given = {field.name: value for field, value in asked.ListFields()}
        values = {name: given.get(name, default) for name, default in self._values.items()}
        sampling = SamplingParams(
            max_tokens=given.get("max_tokens", min(self._max_tokens, room)),
            temperature=values["temperature"],
            top_p=values["top_p"],
            top_k=0 if values["top_k"] == -1 else values["top_k"],
            seed=given.get("seed", secrets.randbits(63)),
            stop_token_ids=frozenset() if asked.ignore_eos else self._end_tokens,
            logit_bias=dict(asked.logit_bias),
        )
        sampling.validate(self._vocab_size)
        return sampling
