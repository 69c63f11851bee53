"""Completes a request's sampling parameters from the generation config."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import RequestError, StartupError, invalid
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.v1 import inference_pb2

_NEUTRAL: dict[str, Any] = {
    # As in vLLM and OpenAI's API, a checkpoint that says nothing is sampled at temperature 1.
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_OVERRIDABLE = (*_NEUTRAL, "max_new_tokens", "do_sample", "eos_token_id")
_CAP = "most_new_tokens"


def generation_config(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    overrides = dict(settings.override_generation_config)
    if unknown := [name for name in overrides if name not in _OVERRIDABLE]:
        raise StartupError(
            f"--override-generation-config: {unknown[0]} is not one of {', '.join(_OVERRIDABLE)}"
        )
    own, source = checkpoint.generation_config, settings.generation_config
    # Without its end tokens a model would never stop.
    base = own if source == "auto" else {name: own[name] for name in ("eos_token_id",) if name in own}
    chosen = ({} if source in ("auto", "vllm") else _read_config(Path(source).expanduser())) | overrides
    chosen = {name: value for name, value in chosen.items() if value is not None}
    if "temperature" in overrides:
        chosen["do_sample"] = overrides.get("do_sample", True)
    # As in vLLM, the operator's limit also binds requests that ask for more.
    return base | chosen | ({_CAP: chosen["max_new_tokens"]} if "max_new_tokens" in chosen else {})


def _read_config(path: Path) -> dict[str, Any]:
    path = path / "generation_config.json" if path.is_dir() else path
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(
            f"--generation-config: give auto, vllm or a folder; cannot read {path}: {error}"
        ) from None


class SamplingDefaults:
    def __init__(
        self, config: Mapping[str, Any], tokenizer_eos: int | None, vocab_size: int, context: int
    ) -> None:
        self.vocab_size, self._context = vocab_size, context
        self._max_tokens, self._cap = config.get("max_new_tokens", context), config.get(_CAP, context)
        self._values = {name: config.get(name, neutral) for name, neutral in _NEUTRAL.items()}
        if config.get("do_sample") is False:
            self._values["temperature"] = 0.0
        ends = config.get("eos_token_id", tokenizer_eos)
        try:
            self._end_tokens = frozenset(ends if isinstance(ends, list) else [ends]) - {None}
            inference_pb2.SamplingParams(max_tokens=self._max_tokens, **self._values)
            self.complete(inference_pb2.SamplingParams(), 0)
        except (RequestError, TypeError, ValueError) as error:
            raise StartupError(f"the generation config is unusable: {error}") from None

    def complete(self, asked: inference_pb2.SamplingParams, prompt_tokens: int) -> SamplingParams:
        room = self._context - prompt_tokens
        if asked.max_tokens > room:
            raise invalid(
                "max_tokens",
                f"{asked.max_tokens} and the prompt's {prompt_tokens} exceed the context of {self._context}",
            )
        for name in ("logit_bias", "stop_token_ids"):
            if len(getattr(asked, name)) > self.vocab_size:
                raise invalid(name, "it lists more tokens than the vocabulary has")
        given = {field.name: value for field, value in asked.ListFields()}
        values = {name: given.get(name, default) for name, default in self._values.items()}
        if values["top_k"] == -1:
            values["top_k"] = 0
        sampling = SamplingParams(
            max_tokens=min(given.get("max_tokens", self._max_tokens), room, self._cap),
            seed=given.get("seed", secrets.randbits(63)),
            stop_token_ids=frozenset(asked.stop_token_ids).union(
                () if asked.ignore_eos else self._end_tokens
            ),
            logit_bias=dict(asked.logit_bias),
            min_tokens=asked.min_tokens,
            logprobs=given.get("logprobs"),
            **values,
        )
        sampling.validate(self.vocab_size)
        return sampling
