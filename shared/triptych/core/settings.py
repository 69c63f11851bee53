"""Every setting, declared once. Flags, TRIPTYCH_* variables and config file keys are derived from here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from triptych.core import setting_parsers as parsers
from triptych.core.media_io import parse_media_io_kwargs
from triptych.core.sizes import GIB, MIB, parse_size
from triptych.core.speculative_config import parse_speculative_config

T = TypeVar("T")

# The commands that take settings. The first four also name the services that they run.
GATEWAY = "gateway"
TOKENIZER = "tokenizer"
ENCODER = "encoder"
DECODER = "decoder"
SERVE = "serve"

_COMPUTE_STAGES = (ENCODER, DECODER)
_STAGES = (TOKENIZER, *_COMPUTE_STAGES)
_ALL_COMMANDS = (GATEWAY, *_STAGES, SERVE)
_PUBLIC_API_COMMANDS = (GATEWAY, TOKENIZER, SERVE)
"""The commands whose processes take requests from clients."""

SECRETS = ("api_key", "media_proxy", "otlp_traces_endpoint")
"""The settings that may hold credentials. They are left out of reprs and of subprocesses' command lines."""

_DEFAULT_MEDIA_LIMIT = 32
_DEFAULT_REQUEST_PIXELS = 500_000_000
"""Room for 32 phone photos of 15 megapixels, or ten of 50."""
INTEGER_BITS = {"int8": 8, "int4": 4}
"""The width of a language model's weights under each `--quantization` that multiplies in integers."""
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}
_TOOL_CALL_PARSERS = (
    *("hermes", "qwen3_coder", "qwen3_xml", "mimo", "gemma4", "mistral"),
    *("llama3_json", "llama4_json", "pythonic", "llama4_pythonic"),
)
_REASONING_PARSERS = (
    *("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "mimo", "minimax_m2"),
    *("nemotron_v3", "olmo3", "step3", "gemma4", "mistral"),
)
_parse_device = parsers.OneOf("auto", "cpu", "cuda")


@dataclass(frozen=True)
class Declaration:
    """What the command line and the config file need to know about one field of `Settings`."""

    help: str
    parse: Callable[[str], Any]
    """Converts text to the value (to one element, for a tuple field), or raises ValueError."""
    metavar: str
    """The placeholder for the value in `--help`. A boolean flag has none."""
    commands: tuple[str, ...]
    """The commands that accept the flag."""
    per_model: bool
    """Whether the config file of `triptych serve` may give each model its own value."""


def _setting(
    *, default: T, parse: Callable[[str], Any], metavar: str = "", commands: tuple[str, ...], help: str
) -> T:
    """Declares a field of `Settings` that has one value for the whole server."""
    declaration = Declaration(help=help, parse=parse, metavar=metavar, commands=commands, per_model=False)
    return field(default_factory=lambda: default, metadata={"declaration": declaration})


def _model_setting(
    *, default: T, parse: Callable[[str], Any], metavar: str = "", stages: tuple[str, ...], help: str
) -> T:
    """Declares a per-model field of `Settings`, which `triptych serve` accepts and passes on to `stages`."""
    commands = (*stages, SERVE)
    declaration = Declaration(help=help, parse=parse, metavar=metavar, commands=commands, per_model=True)
    return field(default_factory=lambda: default, metadata={"declaration": declaration})


@dataclass(frozen=True)
class Settings:
    """The configuration of a server, a model or one service. Each field is the flag of the same name."""

    model: str = ""
    """The model's hub name or folder. It is a positional argument, not a flag."""

    # Addresses
    host: str = _setting(
        default="127.0.0.1",
        parse=str,
        metavar="HOST",
        commands=_ALL_COMMANDS,
        help="The address to listen on.",
    )
    port: int = _setting(
        default=8000,
        parse=parsers.port,
        metavar="PORT",
        commands=(GATEWAY, SERVE),
        help="The port of the OpenAI API.",
    )
    grpc_port: int = _setting(
        default=50051,
        parse=parsers.port,
        metavar="PORT",
        commands=(*_STAGES, SERVE),
        help="The gRPC port. With serve it counts up for further models.",
    )
    uds: str | None = _setting(
        default=None,
        parse=str,
        metavar="PATH",
        commands=_STAGES,
        help="Listen on this Unix socket. An encoder or a decoder then opens no port.",
    )
    shared_cores_file: str | None = _setting(
        default=None,
        parse=str,
        metavar="PATH",
        commands=_COMPUTE_STAGES,
        help="Stages on the same cores name the same file, and make room for each other.",
    )
    tokenizer_address: tuple[str, ...] = _setting(
        default=(),
        parse=parsers.grpc_address,
        metavar="ADDRESS",
        commands=(GATEWAY,),
        help="Each model's tokenizers. A name stands for all its addresses.",
    )
    encoder_address: tuple[str, ...] = _setting(
        default=(),
        parse=parsers.grpc_address,
        metavar="ADDRESS",
        commands=(TOKENIZER,),
        help="The encoders, each HOST:PORT or unix:PATH. Text needs none.",
    )
    decoder_address: tuple[str, ...] = _setting(
        default=(),
        parse=parsers.grpc_address,
        metavar="ADDRESS",
        commands=(TOKENIZER,),
        help="The decoders, likewise. Encode needs none.",
    )

    # Failover and shutdown
    peer_timeout: float = _setting(
        default=5.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        commands=_PUBLIC_API_COMMANDS,
        help="A replica that is silent for so long is taken to be lost.",
    )
    failover_timeout: float = _setting(
        default=60.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        commands=_PUBLIC_API_COMMANDS,
        help="How long a request waits for a replica to come back.",
    )
    max_failovers: int = _setting(
        default=3,
        parse=parsers.non_negative_int,
        metavar="N",
        commands=_PUBLIC_API_COMMANDS,
        help="The replicas that a request may lose in a row, without progress.",
    )
    drain_timeout: float = _setting(
        default=30.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        commands=_ALL_COMMANDS,
        help="After SIGTERM, how long the requests under way may take.",
    )

    # Metrics, logs and traces
    metrics_port: int | None = _setting(
        default=None,
        parse=parsers.port,
        metavar="PORT",
        commands=_STAGES,
        help="A port that serves only /metrics.",
    )
    metrics_from: tuple[str, ...] = _setting(
        default=(),
        parse=parsers.grpc_address,
        metavar="ADDRESS",
        commands=(GATEWAY,),
        help="The gRPC addresses of stages whose metrics /metrics includes.",
    )
    log_format: str = _setting(
        default="text",
        parse=parsers.OneOf("text", "json"),
        metavar="FORMAT",
        commands=_ALL_COMMANDS,
        help="text or json.",
    )
    otlp_traces_endpoint: str | None = _setting(
        default=None,
        parse=parsers.endpoint_url,
        metavar="URL",
        commands=_ALL_COMMANDS,
        help="Send traces to this OTLP collector.",
    )
    log_level: str = _setting(
        default="info",
        parse=parsers.OneOf("debug", "info", "warning", "error"),
        metavar="LEVEL",
        commands=_ALL_COMMANDS,
        help="debug, info, warning or error.",
    )
    enable_log_requests: bool = _setting(
        default=True,
        parse=parsers.boolean,
        commands=_ALL_COMMANDS,
        help="Log one line for each request, without its prompt.",
    )
    disable_log_requests: bool = _setting(
        default=False,
        parse=parsers.boolean,
        commands=_ALL_COMMANDS,
        help="The older name of --no-enable-log-requests.",
    )
    disable_uvicorn_access_log: bool = _setting(
        default=False,
        parse=parsers.boolean,
        commands=_ALL_COMMANDS,
        help="Log no line for requests that came over HTTP.",
    )
    disable_log_stats: bool = _setting(
        default=False,
        parse=parsers.boolean,
        commands=_ALL_COMMANDS,
        help="Do not log the throughput and the queues every 10 s under load.",
    )

    # Reverse proxies and CORS
    stream_keepalive_seconds: float = _setting(
        default=45.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        commands=(GATEWAY, SERVE),
        help="A stream that is silent for so long gets a comment. Until the first, a refusal has its status.",
    )
    root_path: str = _setting(
        default="",
        parse=parsers.url_path,
        metavar="PATH",
        commands=(GATEWAY, SERVE),
        help="The path under which a proxy offers the routes.",
    )
    allowed_origins: Sequence[str] = _setting(
        default=[],
        parse=parsers.cors_origins,
        metavar="JSON",
        commands=(GATEWAY, SERVE),
        help="The web origins that may call, such as '[\"*\"]'.",
    )
    allow_credentials: bool = _setting(
        default=False,
        parse=parsers.boolean,
        commands=(GATEWAY, SERVE),
        help="Let those origins send cookies too.",
    )

    # API keys and TLS
    api_key: tuple[str, ...] = _setting(
        default=(),
        parse=parsers.api_key,
        metavar="KEY",
        commands=_PUBLIC_API_COMMANDS,
        help="Callers must give one of these keys.",
    )
    ssl_certfile: str | None = _setting(
        default=None,
        parse=parsers.existing_file,
        metavar="PATH",
        commands=_PUBLIC_API_COMMANDS,
        help="Serve REST and gRPC over TLS, with this PEM certificate chain.",
    )
    ssl_keyfile: str | None = _setting(
        default=None,
        parse=parsers.existing_file,
        metavar="PATH",
        commands=_PUBLIC_API_COMMANDS,
        help="The certificate's private key, unless the same file holds it.",
    )
    tokenizer_ca_file: str | None = _setting(
        default=None,
        parse=parsers.existing_file,
        metavar="PATH",
        commands=(GATEWAY,),
        help="Call the tokenizers over TLS, trusting these PEM certificates.",
    )
    health_port: int | None = _setting(
        default=None,
        parse=parsers.port,
        metavar="PORT",
        commands=(GATEWAY, SERVE),
        help="A port without TLS that serves only /health and /metrics.",
    )
    grpc_health_port: int | None = _setting(
        default=None,
        parse=parsers.port,
        metavar="PORT",
        commands=(TOKENIZER, SERVE),
        help="A port without TLS that serves only gRPC health checks.",
    )

    # Request limits
    max_request_bytes: int = _setting(
        default=128 * MIB,
        parse=parsers.message_size,
        metavar="SIZE",
        commands=_PUBLIC_API_COMMANDS,
        help="A body, a gRPC message, or all that a request has fetched.",
    )
    max_audio_bytes: int = _setting(
        default=512 * MIB,
        parse=parse_size,
        metavar="SIZE",
        commands=_PUBLIC_API_COMMANDS,
        help="A file to transcribe.",
    )
    max_queued_bytes: int = _setting(
        default=1 * GIB,
        parse=parse_size,
        metavar="SIZE",
        commands=_PUBLIC_API_COMMANDS,
        help="The requests that a service holds, together. More are refused.",
    )
    max_json_depth: int = _setting(
        default=64,
        parse=parsers.json_depth,
        metavar="N",
        commands=_PUBLIC_API_COMMANDS,
        help="Levels of nesting in a request's JSON.",
    )

    # The checkpoint and its names
    download_dir: str | None = _model_setting(
        default=None,
        parse=str,
        metavar="PATH",
        stages=_STAGES,
        help="Where hub models are kept, instead of the hub client's cache.",
    )
    revision: str | None = _model_setting(
        default=None,
        parse=str,
        metavar="REVISION",
        stages=_STAGES,
        help="A hub branch, tag or commit.",
    )
    served_model_name: tuple[str, ...] = _model_setting(
        default=(),
        parse=str,
        metavar="NAME",
        stages=_STAGES,
        help="The model's name in APIs and metrics; further names are aliases.",
    )

    # Devices, dtypes and kernels
    device: str = _model_setting(
        default="auto",
        parse=_parse_device,
        metavar="DEVICE",
        stages=_COMPUTE_STAGES,
        help="cpu, cuda, or auto, which takes a GPU if there is one.",
    )
    encoder_device: str | None = _model_setting(
        default=None,
        parse=_parse_device,
        metavar="DEVICE",
        stages=(),
        help="The encoder's, if it is not the decoder's --device.",
    )
    gpu_memory_utilization: float | None = _model_setting(
        default=None,
        parse=parsers.fraction,
        metavar="SHARE",
        stages=_COMPUTE_STAGES,
        help="The share of a GPU's memory for all that this command starts: 0.9.",
    )
    enforce_eager: bool = _model_setting(
        default=False,
        parse=parsers.boolean,
        stages=(DECODER,),
        help="Capture no CUDA graphs.",
    )
    dtype: str = _model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "float32", "float", "bfloat16", "float16", "half"),
        metavar="DTYPE",
        stages=_STAGES,
        help="float32, bfloat16, float16 or auto: the type of KV caches, and on a GPU of activations too. "
        "On Zen 4 and later, bfloat16 also rounds the operands of matrix products.",
    )
    quantization: str | None = _model_setting(
        default=None,
        parse=parsers.OneOf(
            "auto_awq",
            "auto_gptq",
            "awq",
            "awq_marlin",
            "bitsandbytes",
            "compressed-tensors",
            "fp8",
            "gptq",
            "gptq_marlin",
            *INTEGER_BITS,
            "moe_wna16",
            "none",
        ),
        metavar="METHOD",
        stages=_STAGES,
        help=(
            "int8 and int4 multiply in integers on a CPU, which is faster; int4 loses far more than int8. "
            "fp8 only saves memory. Other values must agree with the checkpoint."
        ),
    )
    hf_overrides: Mapping[str, Any] = _model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=_STAGES,
        help="Overrides fields of config.json.",
    )
    rope_scaling: Mapping[str, Any] = _model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=_STAGES,
        help='Scales RoPE for a longer context, as in {"rope_type": "yarn", "factor": 4}.',
    )
    rope_theta: float | None = _model_setting(
        default=None,
        parse=parsers.rope_theta,
        metavar="NUMBER",
        stages=_STAGES,
        help="Overrides the base of the language model's RoPE.",
    )
    model_impl: str = _model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "native", "vllm", "transformers"),
        metavar="NAME",
        stages=_STAGES,
        help="native (or vllm), transformers, or auto, which is native where the model type has a family.",
    )
    runner: str = _model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "generate", "pooling"),
        metavar="NAME",
        stages=(GATEWAY, *_STAGES),
        help="generate, pooling (to embed or rerank), or auto, which follows the checkpoint's files.",
    )
    kernels: str = _model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "reference"),
        metavar="NAME",
        stages=_COMPUTE_STAGES,
        help="auto takes the tuned kernels; reference is plain torch.",
    )
    threads: int | None = _model_setting(
        default=None,
        parse=parsers.positive_int,
        metavar="N",
        stages=_COMPUTE_STAGES,
        help="Threads for arithmetic. By default, one for each usable core.",
    )
    step_timeout: float = _model_setting(
        default=120.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=_COMPUTE_STAGES,
        help="A stage exits if a step makes no progress for this long.",
    )

    # Scheduling and the KV cache
    max_model_len: int | None = _model_setting(
        default=None,
        parse=parsers.num_tokens,
        metavar="N",
        stages=(TOKENIZER, DECODER),
        help="Lowers the checkpoint's limit on prompt plus answer tokens.",
    )
    max_num_batched_tokens: int | None = _model_setting(
        default=None,
        parse=parsers.num_tokens,
        metavar="N",
        stages=(DECODER,),
        help="Tokens in one decoder step: 256 on a CPU, 2048 on a GPU.",
    )
    max_num_seqs: int = _model_setting(
        default=256,
        parse=parsers.positive_int,
        metavar="N",
        stages=(DECODER,),
        help="Requests in one decoder step.",
    )
    stream_interval_ms: int = _model_setting(
        default=50,
        parse=parsers.milliseconds,
        metavar="N",
        stages=(DECODER,),
        help="Tokens that come within this time are sent together; 0 sends each.",
    )
    max_concurrent_requests: int = _model_setting(
        default=4096,
        parse=parsers.positive_int,
        metavar="N",
        stages=(GATEWAY, *_STAGES),
        help="Calls that a service holds, running or queued. More are refused.",
    )
    max_queue_time: float | None = _model_setting(
        default=None,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=(TOKENIZER,),
        help="A request that an encoder or a decoder has not started on within this gets a 429.",
    )
    kv_cache_memory_bytes: int | None = _model_setting(
        default=None,
        parse=parse_size,
        metavar="SIZE",
        stages=(DECODER,),
        help="Each rank's KV cache. CPU: 1GiB, or what --max-model-len or an image needs. GPU: what is left.",
    )
    kv_cache_dtype: str = _model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "fp8", "fp8_e4m3"),
        metavar="DTYPE",
        stages=(DECODER,),
        help="auto (as --dtype), or fp8_e4m3.",
    )
    tensor_parallel_size: int = _model_setting(
        default=1,
        parse=parsers.positive_int,
        metavar="N",
        stages=(DECODER,),
        help="Processes that share a decoder's layers.",
    )
    enable_prefix_caching: bool = _model_setting(
        default=True,
        parse=parsers.boolean,
        stages=(DECODER,),
        help="Reuse the KV blocks of equal prompt beginnings.",
    )
    # Only the decoder reads it, but every service accepts it.
    speculative_config: Mapping[str, Any] = _model_setting(
        default={},
        parse=parse_speculative_config,
        metavar="JSON",
        stages=(GATEWAY, *_STAGES),
        help='Speculative decoding in the decoder, as in {"method": "ngram", "num_speculative_tokens": 5}.',
    )

    # The encoder cache, replicas and encoder batches
    encoder_cache_bytes: int = _model_setting(
        default=256 * MIB,
        parse=parse_size,
        metavar="SIZE",
        stages=(ENCODER,),
        help="The size of the embedding cache; 0 turns it off.",
    )
    encoder_cache_dir: str | None = _model_setting(
        default=None,
        parse=str,
        metavar="PATH",
        stages=(ENCODER,),
        help="Also keep embeddings in this folder, where they outlast a restart.",
    )
    encoder_cache_dir_bytes: int = _model_setting(
        default=10 * GIB,
        parse=parse_size,
        metavar="SIZE",
        stages=(ENCODER,),
        help="That folder's size.",
    )
    encoder_replicas: int = _model_setting(
        default=1,
        parse=parsers.positive_int,
        metavar="N",
        stages=(),
        help="Encoders to start for a model.",
    )
    decoder_replicas: int = _model_setting(
        default=1,
        parse=parsers.positive_int,
        metavar="N",
        stages=(),
        help="Decoders to start for a model.",
    )
    max_num_encoder_tokens: int = _model_setting(
        default=2048,
        parse=parsers.positive_int,
        metavar="N",
        stages=(ENCODER,),
        help="Patches, frames or tokens in one tower batch, which holds at least one crop, window or text.",
    )

    # Images and audio
    language_model_only: bool = _model_setting(
        default=False,
        parse=parsers.boolean,
        stages=_STAGES,
        help="Serve text alone, and load no tower.",
    )
    mm_processor_kwargs: Mapping[str, Any] = _model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=(TOKENIZER, ENCODER),
        help="Overrides settings of the checkpoint's image processor.",
    )
    media_io_kwargs: Mapping[str, Any] = _model_setting(
        default={},
        parse=parse_media_io_kwargs,
        metavar="JSON",
        stages=(TOKENIZER,),
        help='How videos are sampled: {"video": {"num_frames": N, "fps": RATE}}.',
    )
    limit_mm_per_prompt: Mapping[str, int] = _model_setting(
        default={"image": _DEFAULT_MEDIA_LIMIT},
        parse=parsers.media_limits,
        metavar="JSON",
        stages=(TOKENIZER,),
        help="The most pictures, recordings, videos or files in one request.",
    )
    max_image_pixels: int = _model_setting(
        default=128_000_000,
        parse=parsers.positive_int,
        metavar="N",
        stages=(TOKENIZER,),
        help="The most pixels in a picture.",
    )
    max_request_pixels: int | None = _model_setting(
        default=None,
        parse=parsers.positive_int,
        metavar="N",
        stages=(TOKENIZER,),
        help="The most pixels in all of a request's pictures. "
        f"By default {_DEFAULT_REQUEST_PIXELS}, or --max-image-pixels if that is more.",
    )
    max_audio_seconds: float = _model_setting(
        default=3 * 3600.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=(TOKENIZER,),
        help="The longest recording. Live audio has no limit.",
    )
    max_parallel_windows: int = _model_setting(
        default=4,
        parse=parsers.positive_int,
        metavar="N",
        stages=(TOKENIZER,),
        help="Windows of long recordings at work at once. Each always has one.",
    )
    max_segment_seconds: float = _model_setting(
        default=120.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=(TOKENIZER,),
        help="A streaming speech model starts afresh within this.",
    )
    max_encoder_streams: int = _model_setting(
        default=8,
        parse=parsers.positive_int,
        metavar="N",
        stages=(ENCODER,),
        help="Streams that such a model's encoder holds at once. Others wait.",
    )

    # Fetching media from URLs
    allowed_media_domains: tuple[str, ...] = _model_setting(
        default=(),
        parse=parsers.domain,
        metavar="DOMAIN",
        stages=(TOKENIZER,),
        help="Fetch media from these hosts only.",
    )
    allowed_media_networks: tuple[str, ...] = _model_setting(
        default=(),
        parse=parsers.ip_network,
        metavar="CIDR",
        stages=(TOKENIZER,),
        help="Private or local networks that media may be fetched from.",
    )
    media_proxy: str | None = _model_setting(
        default=None,
        parse=parsers.proxy_url,
        metavar="URL",
        stages=(TOKENIZER,),
        help="Fetch media through this HTTP proxy.",
    )
    media_fetch_timeout: float = _model_setting(
        default=10.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=(TOKENIZER,),
        help="The time to fetch one URL, redirects included.",
    )
    max_media_redirects: int = _model_setting(
        default=3,
        parse=parsers.non_negative_int,
        metavar="N",
        stages=(TOKENIZER,),
        help="Redirects to follow for one URL.",
    )

    # Chat, sampling defaults and tools
    chat_template: str | None = _model_setting(
        default=None,
        parse=str,
        metavar="PATH",
        stages=(TOKENIZER,),
        help="A file with a Jinja chat template, or the template itself.",
    )
    default_chat_template_kwargs: Mapping[str, Any] = _model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=(TOKENIZER,),
        help="The template's variables where a request's chat_template_kwargs do not set them.",
    )
    generation_config: str = _model_setting(
        default="auto",
        parse=str,
        metavar="SOURCE",
        stages=(TOKENIZER,),
        help="Where sampling defaults come from: auto (the checkpoint), vllm (nowhere) or a folder.",
    )
    override_generation_config: Mapping[str, Any] = _model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=(TOKENIZER,),
        help="Overrides those defaults.",
    )
    enable_auto_tool_choice: bool = _model_setting(
        default=True,
        parse=parsers.boolean,
        stages=(TOKENIZER,),
        help="Let the model decide whether to call a tool.",
    )
    tool_call_parser: str | None = _model_setting(
        default=None,
        parse=parsers.OneOf(*_TOOL_CALL_PARSERS),
        metavar="NAME",
        stages=(TOKENIZER,),
        help="The format of tool calls, by vLLM's name for it. By default, the chat template tells.",
    )
    reasoning_parser: str | None = _model_setting(
        default=None,
        parse=parsers.OneOf(*_REASONING_PARSERS, "none"),
        metavar="NAME",
        stages=(TOKENIZER,),
        help="The format of reasoning, by vLLM's name for it, or none. By default, the chat template tells.",
    )
    scheduling_policy: str = _model_setting(
        default="priority",
        parse=parsers.OneOf("priority", "fcfs"),
        metavar="POLICY",
        stages=(TOKENIZER,),
        help="priority, or fcfs to ignore the priority that requests give.",
    )
    strict_parameters: bool = _setting(
        default=False,
        parse=parsers.boolean,
        commands=(GATEWAY, SERVE),
        help="Refuse a request that has an unknown field, rather than ignore the field.",
    )

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in vars(self).items() if name not in SECRETS]
        return f"Settings({', '.join(shown)})"

    @property
    def request_pixel_limit(self) -> int:
        """The most pixels that one request's images may have together."""
        return self.max_request_pixels or max(_DEFAULT_REQUEST_PIXELS, self.max_image_pixels)

    def logs_requests(self, *, over_http: bool) -> bool:
        """Returns whether a request gets its line in the log."""
        is_disabled = self.disable_log_requests or (over_http and self.disable_uvicorn_access_log)
        return self.enable_log_requests and not is_disabled

    def media_limit(self, modality: str) -> int:
        """Returns how many attachments of a modality, such as "image", one request may have."""
        return self.limit_mm_per_prompt.get(modality, _DEFAULT_MEDIA_LIMIT)

    def for_stage(self, stage: str) -> "Settings":
        """Returns a copy in which `device` is the device that `stage` runs on."""
        if stage == TOKENIZER:
            device = "cpu"
        elif stage == ENCODER:
            device = self.encoder_device or self.device
        else:
            device = self.device
        return replace(self, device=device, encoder_device=None)

    @property
    def is_on_gpu(self) -> bool:
        """Whether `device` is a GPU. It is false for "auto", which placement resolves first."""
        return self.device == "cuda"

    @property
    def requested_dtype(self) -> str:
        """`dtype` with its aliases resolved: "auto", "float32", "bfloat16" or "float16"."""
        return _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def uses_tuned_kernels(self) -> bool:
        """Whether the tuned kernels run in place of the reference ones."""
        return self.kernels == "auto"

    @property
    def token_budget(self) -> int:
        """The most tokens in one decoder step: `max_num_batched_tokens`, or the device's default."""
        default = 2048 if self.is_on_gpu else 256
        return self.max_num_batched_tokens or default

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names under which the model is served. The first is its main name, and the rest are aliases."""
        return self.served_model_name or (self.model,)

    @property
    def config_overrides(self) -> dict[str, Any]:
        """`hf_overrides`, with the fields that `rope_scaling` and `rope_theta` set."""
        flags = {"rope_scaling": dict(self.rope_scaling), "rope_theta": self.rope_theta}
        return dict(self.hf_overrides) | {name: value for name, value in flags.items() if value}

    def context_length(self, checkpoint_limit: int) -> int:
        """Returns the most tokens in a sequence: the checkpoint's limit, lowered by `max_model_len`."""
        # One flag applies to all of a server's models, so a value above one model's limit is not an error.
        return min(self.max_model_len or checkpoint_limit, checkpoint_limit)


DECLARATIONS: dict[str, Declaration] = {
    setting.name: setting.metadata["declaration"] for setting in fields(Settings) if setting.metadata
}
"""The declaration of every setting but `model`, by field name."""
