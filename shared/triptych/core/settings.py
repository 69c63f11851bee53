"""Every setting, declared once. Flags, TRIPTYCH_* variables and the config file's keys all come from here."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from triptych.core.limits import MAX_IMAGES
from triptych.core.sizes import GIB, MIB, parse_size

Value = TypeVar("Value")

GATEWAY, TOKENIZER, ENCODER, DECODER, SERVE = "gateway", "tokenizer", "encoder", "decoder", "serve"
_COMPUTE = (ENCODER, DECODER)
_STAGES = (TOKENIZER, *_COMPUTE)
_DTYPE_ALIASES = {"auto": "float32", "float": "float32", "half": "float16"}


@dataclass(frozen=True)
class Declaration:
    help: str
    parse: Callable[[str], Any]
    metavar: str
    commands: tuple[str, ...]
    """Those that take the flag."""
    per_model: bool
    """`triptych serve` hands it on to a model's stages, and its config file may set it for one model."""


def _setting(
    default: Value, parse: Callable[[str], Any], metavar: str, commands: tuple[str, ...], help: str
) -> Value:
    declaration = Declaration(help, parse, metavar, commands, per_model=False)
    return field(default_factory=lambda: default, metadata={"declaration": declaration})


def _model_setting(
    default: Value, parse: Callable[[str], Any], metavar: str, stages: tuple[str, ...], help: str
) -> Value:
    declaration = Declaration(help, parse, metavar, (*stages, SERVE), per_model=True)
    return field(default_factory=lambda: default, metadata={"declaration": declaration})


def _whole(text: str, lowest: int = 1, highest: int = 2**31 - 1) -> int:
    if not text.strip().isdecimal() or not lowest <= int(text) <= highest:
        raise ValueError(f"{text!r} is not a whole number from {lowest} to {highest}")
    return int(text)


def _port(text: str) -> int:
    return _whole(text, 1, 65535)


def _milliseconds(text: str) -> int:
    return _whole(text, 0, 1000)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return float(text)


def _switch(text: str) -> bool:
    return _one_of("true", "false", "yes", "no", "on", "off", "1", "0")(text) in ("true", "yes", "on", "1")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{text!r} is not a JSON object")
    return value


def _media_limits(text: str) -> dict[str, int]:
    limits = _json_object(text)
    for kind, count in limits.items():
        if kind not in ("image", "audio", "video") or type(count) is not int or count < 0:
            raise ValueError(f'expected counts such as {{"image": 4}}, not {json.dumps({kind: count})}')
    return limits


@dataclass(frozen=True)
class Settings:
    model: str = ""
    """A hub name or a folder. It is an argument, not a flag."""

    host: str = _setting("127.0.0.1", str, "HOST", (GATEWAY, *_STAGES, SERVE), "The address to listen on.")
    port: int = _setting(8000, _port, "PORT", (GATEWAY, SERVE), "The port of the OpenAI API.")
    grpc_port: int = _setting(
        50051, _port, "PORT", (*_STAGES, SERVE), "The gRPC port. With serve it counts up for further models."
    )
    uds: str | None = _setting(None, str, "PATH", _COMPUTE, "Listen on this Unix socket instead of a port.")
    shared_cores_file: str | None = _setting(
        None,
        str,
        "PATH",
        _COMPUTE,
        "Stages on the same cores name the same file, and make room for each other.",
    )
    tokenizer_address: tuple[str, ...] = _setting(
        (), str, "ADDRESS", (GATEWAY,), "The HOST:PORT of each model's tokenizer."
    )
    encoder_address: str | None = _setting(
        None, str, "ADDRESS", (TOKENIZER,), "The encoder's HOST:PORT or unix:PATH. Text needs none."
    )
    decoder_address: str | None = _setting(
        None, str, "ADDRESS", (TOKENIZER,), "The decoder's HOST:PORT or unix:PATH. Encode needs none."
    )
    otlp_traces_endpoint: str | None = _setting(
        None, str, "URL", (GATEWAY, *_STAGES, SERVE), "Send traces to this OTLP collector."
    )
    log_level: str = _setting(
        "info",
        _one_of("debug", "info", "warning", "error"),
        "LEVEL",
        (GATEWAY, *_STAGES, SERVE),
        "debug, info, warning or error.",
    )

    revision: str | None = _model_setting(None, str, "REVISION", _STAGES, "A hub branch, tag or commit.")
    served_model_name: tuple[str, ...] = _model_setting(
        (), str, "NAME", (TOKENIZER,), "The model's name in the APIs; further names are aliases."
    )
    dtype: str = _model_setting(
        "auto",
        _one_of("auto", "float32", "float", "bfloat16", "float16", "half"),
        "DTYPE",
        _STAGES,
        "The type of activations and caches: auto (float32), float32, bfloat16 or float16.",
    )
    kernels: str = _model_setting(
        "auto",
        _one_of("auto", "reference"),
        "NAME",
        _COMPUTE,
        "auto takes the tuned kernels for float32; reference is plain torch.",
    )
    threads: int | None = _model_setting(
        None, _whole, "N", _COMPUTE, "Threads for arithmetic. By default, one for each usable core."
    )
    step_timeout: float = _model_setting(
        120.0, _seconds, "SECONDS", _COMPUTE, "A stage is not ready while one step has run for longer."
    )
    max_model_len: int | None = _model_setting(
        None, _whole, "N", (TOKENIZER, DECODER), "Lowers the checkpoint's limit on prompt plus answer tokens."
    )
    max_num_batched_tokens: int = _model_setting(
        256, _whole, "N", (DECODER,), "Tokens in one decoder step. Longer prompts go in chunks."
    )
    max_num_seqs: int = _model_setting(256, _whole, "N", (DECODER,), "Requests in one decoder step.")
    stream_interval_ms: int = _model_setting(
        50,
        _milliseconds,
        "N",
        (DECODER,),
        "Tokens that come within this time are sent together; 0 sends each.",
    )
    max_concurrent_requests: int = _model_setting(
        4096, _whole, "N", _STAGES, "Calls that a stage holds, running or queued. More are refused."
    )
    kv_cache_memory_bytes: int = _model_setting(
        1 * GIB, parse_size, "SIZE", (DECODER,), "The size of the KV cache."
    )
    enable_prefix_caching: bool = _model_setting(
        True, _switch, "", (DECODER,), "Reuse the KV blocks of equal prompt beginnings."
    )
    encoder_cache_bytes: int = _model_setting(
        256 * MIB, parse_size, "SIZE", (ENCODER,), "The size of the embedding cache; 0 turns it off."
    )
    max_num_encoder_tokens: int = _model_setting(
        2048, _whole, "N", (ENCODER,), "Patches or frames in one tower batch, which holds at least one tile."
    )
    mm_processor_kwargs: Mapping[str, Any] = _model_setting(
        {}, _json_object, "JSON", (TOKENIZER,), "Overrides settings of the checkpoint's image processor."
    )
    limit_mm_per_prompt: Mapping[str, int] = _model_setting(
        {"image": MAX_IMAGES}, _media_limits, "JSON", (TOKENIZER,), "The most pictures in one request."
    )

    @property
    def compute_dtype(self) -> str:
        return _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def uses_tuned_kernels(self) -> bool:
        return self.kernels == "auto" and self.compute_dtype == "float32"

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    def context_length(self, checkpoint_limit: int) -> int:
        # One flag serves all of a server's models, so a value past one model's limit is no error.
        return min(self.max_model_len or checkpoint_limit, checkpoint_limit)


DECLARATIONS: dict[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Settings) if each.metadata
}
