"""Fills in a request's sampling parameters from the generation config."""

import json
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import RequestError, StartupError, invalid
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.v1 import inference_pb2

_NEUTRAL_PARAMS: dict[str, Any] = {
    # As in vLLM and OpenAI's API, a checkpoint that says nothing is sampled at temperature 1.
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
"""The value of each parameter that neither the request nor the generation config gives."""
_OVERRIDABLE_FIELDS = (*_NEUTRAL_PARAMS, "max_new_tokens", "do_sample", "eos_token_id")
_MAX_TOKENS_CAP_FIELD = "max_new_tokens_cap"
"""The field added to a generation config for the operator's `max_new_tokens`, which no request may exceed."""


def load_generation_config(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    """Returns the generation config, with --generation-config and --override-generation-config applied."""
    overrides = dict(settings.override_generation_config)
    for name in overrides:
        if name not in _OVERRIDABLE_FIELDS:
            raise StartupError(
                f"--override-generation-config: {name} is not one of {', '.join(_OVERRIDABLE_FIELDS)}"
            )

    config = dict(checkpoint.generation_config)
    source = settings.generation_config
    if source != "auto":
        # Without its end-of-sequence tokens a model would never stop.
        config = {name: value for name, value in config.items() if name == "eos_token_id"}

    from_file = {} if source in ("auto", "vllm") else _read_config_file(Path(source).expanduser())
    from_operator = {name: value for name, value in (from_file | overrides).items() if value is not None}
    config |= from_operator
    if "temperature" in overrides:
        config["do_sample"] = overrides.get("do_sample", True)
    if "max_new_tokens" in from_operator:
        # As in vLLM, the operator's limit also binds requests that ask for more.
        config[_MAX_TOKENS_CAP_FIELD] = from_operator["max_new_tokens"]
    return config


def _read_config_file(path: Path) -> dict[str, Any]:
    if path.is_dir():
        path = path / "generation_config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(
            f"--generation-config: give auto, vllm or a folder; cannot read {path}: {error}"
        ) from None


class SamplingDefaults:
    """A model's default sampling parameters, from its generation config.

    `eos_token_id` is the tokenizer's, for a config that has none. `extra_eos_token_ids` count in any case.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        eos_token_id: int | None,
        vocab_size: int,
        context_length: int,
        extra_eos_token_ids: Iterable[int | None] = (),
    ) -> None:
        self._vocab_size = vocab_size
        self._context_length = context_length
        self._default_max_tokens = config.get("max_new_tokens", context_length)
        self._max_tokens_cap = config.get(_MAX_TOKENS_CAP_FIELD, context_length)
        self._defaults = {name: config.get(name, neutral) for name, neutral in _NEUTRAL_PARAMS.items()}
        if config.get("do_sample") is False:
            self._defaults["temperature"] = 0.0
        eos_token_ids = config.get("eos_token_id", eos_token_id)
        if not isinstance(eos_token_ids, list):
            eos_token_ids = [eos_token_ids]
        try:
            candidates = [*eos_token_ids, *extra_eos_token_ids]
            self.eos_token_ids = frozenset(token_id for token_id in candidates if token_id is not None)
            # The message checks the values' types, and `complete` their ranges.
            inference_pb2.SamplingParams(max_tokens=self._default_max_tokens, **self._defaults)
            self.complete(inference_pb2.SamplingParams(), num_prompt_tokens=0)
        except (RequestError, TypeError, ValueError) as error:
            raise StartupError(f"the generation config is unusable: {error}") from None

    def complete(self, requested: inference_pb2.SamplingParams, num_prompt_tokens: int) -> SamplingParams:
        """Validates a request's parameters, and fills in each that it left out, including a random seed."""
        for name in ("logit_bias", "stop_token_ids"):
            if len(getattr(requested, name)) > self._vocab_size:
                raise invalid(name, "it lists more tokens than the vocabulary has")

        given = {field.name: value for field, value in requested.ListFields()}
        values = {name: given.get(name, default) for name, default in self._defaults.items()}
        if values["top_k"] == -1:
            values["top_k"] = 0
        # `max_tokens` is a ceiling: agents send one large value to every model.
        num_free_tokens = self._context_length - num_prompt_tokens
        max_tokens = given.get("max_tokens", self._default_max_tokens)
        max_tokens = min(max_tokens, num_free_tokens, self._max_tokens_cap)
        min_tokens = requested.min_tokens
        if min_tokens <= requested.max_tokens:
            min_tokens = min(min_tokens, max_tokens)
        stop_token_ids = frozenset(requested.stop_token_ids)
        if not requested.ignore_eos:
            stop_token_ids |= self.eos_token_ids
        sampling = SamplingParams(
            max_tokens=max_tokens,
            seed=given.get("seed", secrets.randbits(63)),
            stop_token_ids=stop_token_ids,
            logit_bias=dict(requested.logit_bias),
            min_tokens=min_tokens,
            logprobs=given.get("logprobs"),
            prompt_logprobs=given.get("prompt_logprobs"),
            **values,
        )
        sampling.validate(self._vocab_size)
        return sampling
