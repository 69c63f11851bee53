"""Every setting, declared once. Flags, TRIPTYCH_* variables and the config file's keys all come from here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from triptych.core import setting_values as read
from triptych.core.sizes import GIB, MIB, parse_size

Value = TypeVar("Value")

GATEWAY, TOKENIZER, ENCODER, DECODER, SERVE = "gateway", "tokenizer", "encoder", "decoder", "serve"
_COMPUTE = (ENCODER, DECODER)
_STAGES = (TOKENIZER, *_COMPUTE)
_EVERY = (GATEWAY, *_STAGES, SERVE)
_PUBLIC = (GATEWAY, TOKENIZER, SERVE)
SECRETS = ("api_key", "media_proxy")
"""Settings that are never put on a command line, which every user of a machine can read."""
_MAX_MEDIA = 32
_DEVICES = read.OneOf("auto", "cpu", "cuda")
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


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


@dataclass(frozen=True)
class Settings:
    model: str = ""
    """A hub name or a folder. It is an argument, not a flag."""

    host: str = _setting("127.0.0.1", str, "HOST", _EVERY, "The address to listen on.")
    port: int = _setting(8000, read.port, "PORT", (GATEWAY, SERVE), "The port of the OpenAI API.")
    grpc_port: int = _setting(
        50051,
        read.port,
        "PORT",
        (*_STAGES, SERVE),
        "The gRPC port. With serve it counts up for further models.",
    )
    uds: str | None = _setting(
        None, str, "PATH", _STAGES, "Listen on this Unix socket. An encoder or a decoder then opens no port."
    )
    shared_cores_file: str | None = _setting(
        None,
        str,
        "PATH",
        _COMPUTE,
        "Stages on the same cores name the same file, and make room for each other.",
    )
    tokenizer_address: tuple[str, ...] = _setting(
        (),
        read.address,
        "ADDRESS",
        (GATEWAY,),
        "Each model's tokenizers. A name stands for all its addresses.",
    )
    encoder_address: tuple[str, ...] = _setting(
        (),
        read.address,
        "ADDRESS",
        (TOKENIZER,),
        "The encoders, each HOST:PORT or unix:PATH. Text needs none.",
    )
    decoder_address: tuple[str, ...] = _setting(
        (), read.address, "ADDRESS", (TOKENIZER,), "The decoders, likewise. Encode needs none."
    )
    peer_timeout: float = _setting(
        5.0, read.seconds, "SECONDS", _PUBLIC, "A replica that is silent for so long is taken to be lost."
    )
    failover_timeout: float = _setting(
        60.0, read.seconds, "SECONDS", _PUBLIC, "How long a request waits for a replica to come back."
    )
    max_failovers: int = _setting(
        3, read.count, "N", _PUBLIC, "The replicas that a request may lose in a row, without progress."
    )
    drain_timeout: float = _setting(
        30.0, read.seconds, "SECONDS", _EVERY, "After SIGTERM, how long the requests under way may take."
    )
    metrics_port: int | None = _setting(None, read.port, "PORT", _STAGES, "A port that serves only /metrics.")
    metrics_from: tuple[str, ...] = _setting(
        (),
        read.address,
        "ADDRESS",
        (GATEWAY,),
        "The gRPC addresses of stages whose metrics /metrics includes.",
    )
    log_format: str = _setting("text", read.OneOf("text", "json"), "FORMAT", _EVERY, "text or json.")
    otlp_traces_endpoint: str | None = _setting(
        None, str, "URL", _EVERY, "Send traces to this OTLP collector."
    )
    log_level: str = _setting(
        "info",
        read.OneOf("debug", "info", "warning", "error"),
        "LEVEL",
        _EVERY,
        "debug, info, warning or error.",
    )

    root_path: str = _setting(
        "", read.url_path, "PATH", (GATEWAY, SERVE), "The path under which a proxy offers the routes."
    )
    allowed_origins: Sequence[str] = _setting(
        [], read.origins, "JSON", (GATEWAY, SERVE), "The web origins that may call, such as '[\"*\"]'."
    )
    allow_credentials: bool = _setting(
        False, read.switch, "", (GATEWAY, SERVE), "Let those origins send cookies too."
    )

    api_key: tuple[str, ...] = _setting(
        (), read.api_key, "KEY", _PUBLIC, "Callers must give one of these keys."
    )
    ssl_certfile: str | None = _setting(
        None, read.file, "PATH", _PUBLIC, "Serve REST and gRPC over TLS, with this PEM certificate chain."
    )
    ssl_keyfile: str | None = _setting(
        None, read.file, "PATH", _PUBLIC, "The certificate's private key, unless the same file holds it."
    )
    tokenizer_ca_file: str | None = _setting(
        None, read.file, "PATH", (GATEWAY,), "Call the tokenizers over TLS, trusting these PEM certificates."
    )
    health_port: int | None = _setting(
        None, read.port, "PORT", (GATEWAY, SERVE), "A port without TLS that serves only /health and /metrics."
    )
    grpc_health_port: int | None = _setting(
        None, read.port, "PORT", (TOKENIZER, SERVE), "A port without TLS that serves only gRPC health checks."
    )
    max_request_bytes: int = _setting(
        128 * MIB,
        read.message_size,
        "SIZE",
        _PUBLIC,
        "A body, a gRPC message, or all that a request has fetched.",
    )
    max_audio_bytes: int = _setting(512 * MIB, parse_size, "SIZE", _PUBLIC, "A file to transcribe.")
    max_queued_bytes: int = _setting(
        1 * GIB, parse_size, "SIZE", _PUBLIC, "The requests that a service holds, together. More are refused."
    )
    max_json_depth: int = _setting(64, read.depth, "N", _PUBLIC, "Levels of nesting in a request's JSON.")

    download_dir: str | None = _model_setting(
        None, str, "PATH", _STAGES, "Where hub models are kept, instead of the hub client's cache."
    )
    revision: str | None = _model_setting(None, str, "REVISION", _STAGES, "A hub branch, tag or commit.")
    served_model_name: tuple[str, ...] = _model_setting(
        (), str, "NAME", _STAGES, "The model's name in APIs and metrics; further names are aliases."
    )
    device: str = _model_setting(
        "auto", _DEVICES, "DEVICE", _COMPUTE, "cpu, cuda, or auto, which takes a GPU if there is one."
    )
    encoder_device: str | None = _model_setting(
        None, _DEVICES, "DEVICE", (), "The encoder's, if it is not the decoder's --device."
    )
    gpu_memory_utilization: float | None = _model_setting(
        None,
        read.share,
        "SHARE",
        _COMPUTE,
        "The share of a GPU's memory for all that this command starts: 0.9.",
    )
    enforce_eager: bool = _model_setting(False, read.switch, "", (DECODER,), "Capture no CUDA graphs.")
    dtype: str = _model_setting(
        "auto",
        read.OneOf("auto", "float32", "float", "bfloat16", "float16", "half"),
        "DTYPE",
        _STAGES,
        "The type of activations and caches: float32, bfloat16, float16, or auto (16 bits only on a GPU).",
    )
    quantization: str | None = _model_setting(
        None,
        read.OneOf("awq", "awq_marlin", "bitsandbytes", "compressed-tensors", "fp8", "none"),
        "METHOD",
        _STAGES,
        "fp8 quantises weights as they load. Other values must agree with the checkpoint.",
    )
    hf_overrides: Mapping[str, Any] = _model_setting(
        {}, read.json_object, "JSON", _STAGES, "Overrides fields of config.json."
    )
    kernels: str = _model_setting(
        "auto",
        read.OneOf("auto", "reference"),
        "NAME",
        _COMPUTE,
        "auto takes the tuned kernels for float32; reference is plain torch.",
    )
    threads: int | None = _model_setting(
        None, read.whole, "N", _COMPUTE, "Threads for arithmetic. By default, one for each usable core."
    )
    step_timeout: float = _model_setting(
        120.0, read.seconds, "SECONDS", _COMPUTE, "A stage exits if one step runs for longer."
    )
    max_model_len: int | None = _model_setting(
        None,
        read.tokens,
        "N",
        (TOKENIZER, DECODER),
        "Lowers the checkpoint's limit on prompt plus answer tokens.",
    )
    max_num_batched_tokens: int | None = _model_setting(
        None, read.tokens, "N", (DECODER,), "Tokens in one decoder step: 256 on a CPU, 2048 on a GPU."
    )
    max_num_seqs: int = _model_setting(256, read.whole, "N", (DECODER,), "Requests in one decoder step.")
    stream_interval_ms: int = _model_setting(
        50,
        read.milliseconds,
        "N",
        (DECODER,),
        "Tokens that come within this time are sent together; 0 sends each.",
    )
    max_concurrent_requests: int = _model_setting(
        4096,
        read.whole,
        "N",
        (GATEWAY, *_STAGES),
        "Calls that a service holds, running or queued. More are refused.",
    )
    kv_cache_memory_bytes: int | None = _model_setting(
        None,
        parse_size,
        "SIZE",
        (DECODER,),
        "Each rank's KV cache. On a CPU 1GiB or what --max-model-len needs; on a GPU what is left.",
    )
    kv_cache_dtype: str = _model_setting(
        "auto", read.OneOf("auto", "fp8", "fp8_e4m3"), "DTYPE", (DECODER,), "auto (as --dtype), or fp8_e4m3."
    )
    tensor_parallel_size: int = _model_setting(
        1, read.whole, "N", (DECODER,), "Processes that share a decoder's layers."
    )
    enable_prefix_caching: bool = _model_setting(
        True, read.switch, "", (DECODER,), "Reuse the KV blocks of equal prompt beginnings."
    )
    encoder_cache_bytes: int = _model_setting(
        256 * MIB, parse_size, "SIZE", (ENCODER,), "The size of the embedding cache; 0 turns it off."
    )
    encoder_cache_dir: str | None = _model_setting(
        None, str, "PATH", (ENCODER,), "Also keep embeddings in this folder, where they outlast a restart."
    )
    encoder_cache_dir_bytes: int = _model_setting(
        10 * GIB, parse_size, "SIZE", (ENCODER,), "That folder's size."
    )
    encoder_replicas: int = _model_setting(1, read.whole, "N", (), "Encoders to start for a model.")
    decoder_replicas: int = _model_setting(1, read.whole, "N", (), "Decoders to start for a model.")
    max_num_encoder_tokens: int = _model_setting(
        2048,
        read.whole,
        "N",
        (ENCODER,),
        "Patches or frames in one tower batch, which holds at least one tile.",
    )
    mm_processor_kwargs: Mapping[str, Any] = _model_setting(
        {},
        read.json_object,
        "JSON",
        (TOKENIZER, ENCODER),
        "Overrides settings of the checkpoint's image processor.",
    )
    limit_mm_per_prompt: Mapping[str, int] = _model_setting(
        {"image": _MAX_MEDIA},
        read.media_limits,
        "JSON",
        (TOKENIZER,),
        "The most pictures or recordings in one request.",
    )
    max_image_pixels: int = _model_setting(
        128_000_000, read.whole, "N", (TOKENIZER,), "The most pixels in a picture."
    )
    max_audio_seconds: float = _model_setting(
        3 * 3600.0, read.seconds, "SECONDS", (TOKENIZER,), "The longest recording. Live audio has no limit."
    )
    max_parallel_windows: int = _model_setting(
        4, read.whole, "N", (TOKENIZER,), "Windows of long recordings at work at once. Each always has one."
    )
    max_segment_seconds: float = _model_setting(
        120.0, read.seconds, "SECONDS", (TOKENIZER,), "A model that hears streams starts afresh within this."
    )
    max_encoder_streams: int = _model_setting(
        8, read.whole, "N", (ENCODER,), "Streams that such a model's encoder holds at once. Others wait."
    )
    allowed_media_domains: tuple[str, ...] = _model_setting(
        (), read.domain, "DOMAIN", (TOKENIZER,), "Fetch media from these hosts only."
    )
    allowed_media_networks: tuple[str, ...] = _model_setting(
        (), read.network, "CIDR", (TOKENIZER,), "Private or local networks that media may be fetched from."
    )
    media_proxy: str | None = _model_setting(
        None, read.proxy, "URL", (TOKENIZER,), "Fetch media through this HTTP proxy."
    )
    media_fetch_timeout: float = _model_setting(
        10.0, read.seconds, "SECONDS", (TOKENIZER,), "The time to fetch one URL, redirects included."
    )
    max_media_redirects: int = _model_setting(
        3, read.count, "N", (TOKENIZER,), "Redirects to follow for one URL."
    )
    chat_template: str | None = _model_setting(
        None, str, "PATH", (TOKENIZER,), "A file with a Jinja chat template, or the template itself."
    )
    generation_config: str = _model_setting(
        "auto",
        str,
        "SOURCE",
        (TOKENIZER,),
        "Where sampling defaults come from: auto (the checkpoint), vllm (nowhere) or a folder.",
    )
    override_generation_config: Mapping[str, Any] = _model_setting(
        {}, read.json_object, "JSON", (TOKENIZER,), "Overrides those defaults."
    )
    enable_auto_tool_choice: bool = _model_setting(
        True, read.switch, "", (TOKENIZER,), "Let the model decide whether to call a tool."
    )
    tool_call_parser: str | None = _model_setting(
        None,
        read.OneOf("hermes"),
        "NAME",
        (TOKENIZER,),
        "The model's way of writing tool calls: hermes. By default, the chat template tells.",
    )

    def media_limit(self, kind: str) -> int:
        return self.limit_mm_per_prompt.get(kind, _MAX_MEDIA)

    def for_stage(self, stage: str) -> "Settings":
        device = self.encoder_device if stage == ENCODER else "cpu" if stage == TOKENIZER else None
        return replace(self, device=device or self.device, encoder_device=None)

    @property
    def is_on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def requested_dtype(self) -> str:
        return _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def uses_tuned_kernels(self) -> bool:
        return self.kernels == "auto" and (self.is_on_gpu or self.requested_dtype in ("auto", "float32"))

    @property
    def token_budget(self) -> int:
        return self.max_num_batched_tokens or (2048 if self.is_on_gpu else 256)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    def context_length(self, checkpoint_limit: int) -> int:
        # One flag serves all of a server's models, so a value past one model's limit is no error.
        return min(self.max_model_len or checkpoint_limit, checkpoint_limit)


DECLARATIONS: dict[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Settings) if each.metadata
}
