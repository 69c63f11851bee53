"""The settings of a model and of its inputs. A group's docstring heads it in `--help`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from triptych.core.settings import parsers
from triptych.core.settings.declaration import (
    COMPUTE_STAGES,
    DECODER,
    ENCODER,
    GATEWAY,
    SERVE,
    STAGES,
    TOKENIZER,
    model_setting,
    setting,
)
from triptych.core.settings.media_io import parse_media_io_kwargs
from triptych.core.settings.speculative_config import parse_speculative_config
from triptych.core.sizes import GIB, MIB, parse_size

DEFAULT_MEDIA_LIMIT = 32
DEFAULT_REQUEST_PIXELS = 500_000_000
"""Room for 32 phone photos of 15 megapixels, or ten of 50."""
INTEGER_BITS = {"int8": 8, "int4": 4}
"""The width of a language model's weights under each `--quantization` that multiplies in integers."""
_TOOL_CALL_PARSERS = (
    *("hermes", "qwen3_coder", "qwen3_xml", "mimo", "gemma4", "mistral"),
    *("llama3_json", "llama4_json", "pythonic", "llama4_pythonic"),
)
_REASONING_PARSERS = (
    *("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "mimo", "minimax_m2"),
    *("nemotron_v3", "olmo3", "step3", "gemma4", "mistral"),
)
_parse_device = parsers.OneOf("auto", "cpu", "cuda")


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    """The checkpoint and its names."""

    download_dir: str | None = model_setting(
        default=None,
        parse=str,
        metavar="PATH",
        stages=STAGES,
        help="Where hub models are kept, instead of the hub client's cache.",
    )
    revision: str | None = model_setting(
        default=None,
        parse=str,
        metavar="REVISION",
        stages=STAGES,
        help="A hub branch, tag or commit.",
    )
    served_model_name: tuple[str, ...] = model_setting(
        default=(),
        parse=str,
        metavar="NAME",
        stages=STAGES,
        help="The model's name in APIs and metrics; further names are aliases.",
    )
    hf_overrides: Mapping[str, Any] = model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=STAGES,
        help="Overrides fields of config.json.",
    )
    rope_scaling: Mapping[str, Any] = model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=STAGES,
        help='Scales RoPE for a longer context, as in {"rope_type": "yarn", "factor": 4}.',
    )
    rope_theta: float | None = model_setting(
        default=None,
        parse=parsers.rope_theta,
        metavar="NUMBER",
        stages=STAGES,
        help="Overrides the base of the language model's RoPE.",
    )
    model_impl: str = model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "native", "vllm", "transformers"),
        metavar="NAME",
        stages=STAGES,
        help="native (or vllm), transformers, or auto, which is native where the model type has a family.",
    )
    runner: str = model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "generate", "pooling"),
        metavar="NAME",
        stages=(GATEWAY, *STAGES),
        help="generate, pooling (to embed or rerank), or auto, which follows the checkpoint's files.",
    )


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    """Devices, dtypes and kernels."""

    device: str = model_setting(
        default="auto",
        parse=_parse_device,
        metavar="DEVICE",
        stages=COMPUTE_STAGES,
        help="cpu, cuda, or auto, which takes a GPU if there is one.",
    )
    encoder_device: str | None = model_setting(
        default=None,
        parse=_parse_device,
        metavar="DEVICE",
        stages=(),
        help="The encoder's, if it is not the decoder's --device.",
    )
    gpu_memory_utilization: float | None = model_setting(
        default=None,
        parse=parsers.fraction,
        metavar="SHARE",
        stages=COMPUTE_STAGES,
        help="The share of a GPU's memory for all that this command starts: 0.9.",
    )
    enforce_eager: bool = model_setting(
        default=False,
        parse=parsers.boolean,
        stages=(DECODER,),
        help="Capture no CUDA graphs.",
    )
    dtype: str = model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "float32", "float", "bfloat16", "float16", "half"),
        metavar="DTYPE",
        stages=STAGES,
        help="float32, bfloat16, float16 or auto: the type of KV caches, and on a GPU of activations too. "
        "On Zen 4 and later, bfloat16 also rounds the operands of matrix products.",
    )
    quantization: str | None = model_setting(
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
        stages=STAGES,
        help=(
            "int8 and int4 multiply in integers on a CPU, which is faster; int4 loses far more than int8. "
            "fp8 only saves memory. Other values must agree with the checkpoint."
        ),
    )
    kernels: str = model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "reference"),
        metavar="NAME",
        stages=COMPUTE_STAGES,
        help="auto takes the tuned kernels; reference is plain torch.",
    )
    threads: int | None = model_setting(
        default=None,
        parse=parsers.positive_int,
        metavar="N",
        stages=COMPUTE_STAGES,
        help="Threads for arithmetic. By default, one for each usable core.",
    )
    step_timeout: float = model_setting(
        default=120.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=COMPUTE_STAGES,
        help="A stage exits if a step makes no progress for this long.",
    )


@dataclass(frozen=True, kw_only=True)
class SchedulingSettings:
    """Scheduling and the KV cache."""

    max_model_len: int | None = model_setting(
        default=None,
        parse=parsers.num_tokens,
        metavar="N",
        stages=(TOKENIZER, DECODER),
        help="Lowers the checkpoint's limit on prompt plus answer tokens.",
    )
    max_num_batched_tokens: int | None = model_setting(
        default=None,
        parse=parsers.num_tokens,
        metavar="N",
        stages=(DECODER,),
        help="Tokens in one decoder step: 256 on a CPU, 2048 on a GPU.",
    )
    max_num_seqs: int = model_setting(
        default=256,
        parse=parsers.positive_int,
        metavar="N",
        stages=(DECODER,),
        help="Requests in one decoder step.",
    )
    stream_interval_ms: int = model_setting(
        default=50,
        parse=parsers.milliseconds,
        metavar="N",
        stages=(DECODER,),
        help="Tokens that come within this time are sent together; 0 sends each.",
    )
    max_concurrent_requests: int = model_setting(
        default=4096,
        parse=parsers.positive_int,
        metavar="N",
        stages=(GATEWAY, *STAGES),
        help="Calls that a service holds, running or queued. More are refused.",
    )
    max_queue_time: float | None = model_setting(
        default=None,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=(TOKENIZER,),
        help="A request that an encoder or a decoder has not started on within this gets a 429.",
    )
    kv_cache_memory_bytes: int | None = model_setting(
        default=None,
        parse=parse_size,
        metavar="SIZE",
        stages=(DECODER,),
        help="Each rank's KV cache. CPU: 1GiB, or what --max-model-len or an image needs. GPU: what is left.",
    )
    kv_cache_dtype: str = model_setting(
        default="auto",
        parse=parsers.OneOf("auto", "fp8", "fp8_e4m3"),
        metavar="DTYPE",
        stages=(DECODER,),
        help="auto (as --dtype), or fp8_e4m3.",
    )
    tensor_parallel_size: int = model_setting(
        default=1,
        parse=parsers.positive_int,
        metavar="N",
        stages=(DECODER,),
        help="Processes that share a decoder's layers.",
    )
    enable_prefix_caching: bool = model_setting(
        default=True,
        parse=parsers.boolean,
        stages=(DECODER,),
        help="Reuse the KV blocks of equal prompt beginnings.",
    )
    # Only the decoder reads it, but every service accepts it.
    speculative_config: Mapping[str, Any] = model_setting(
        default={},
        parse=parse_speculative_config,
        metavar="JSON",
        stages=(GATEWAY, *STAGES),
        help='Speculative decoding in the decoder, as in {"method": "ngram", "num_speculative_tokens": 5}.',
    )


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """The encoder cache, replicas and encoder batches."""

    encoder_cache_bytes: int = model_setting(
        default=256 * MIB,
        parse=parse_size,
        metavar="SIZE",
        stages=(ENCODER,),
        help="The size of the embedding cache; 0 turns it off.",
    )
    encoder_cache_dir: str | None = model_setting(
        default=None,
        parse=str,
        metavar="PATH",
        stages=(ENCODER,),
        help="Also keep embeddings in this folder, where they outlast a restart.",
    )
    encoder_cache_dir_bytes: int = model_setting(
        default=10 * GIB,
        parse=parse_size,
        metavar="SIZE",
        stages=(ENCODER,),
        help="That folder's size.",
    )
    encoder_replicas: int = model_setting(
        default=1,
        parse=parsers.positive_int,
        metavar="N",
        stages=(),
        help="Encoders to start for a model.",
    )
    decoder_replicas: int = model_setting(
        default=1,
        parse=parsers.positive_int,
        metavar="N",
        stages=(),
        help="Decoders to start for a model.",
    )
    max_num_encoder_tokens: int = model_setting(
        default=2048,
        parse=parsers.positive_int,
        metavar="N",
        stages=(ENCODER,),
        help="Patches, frames or tokens in one tower batch, which holds at least one crop, window or text.",
    )


@dataclass(frozen=True, kw_only=True)
class MediaSettings:
    """Images and audio."""

    language_model_only: bool = model_setting(
        default=False,
        parse=parsers.boolean,
        stages=STAGES,
        help="Serve text alone, and load no tower.",
    )
    mm_processor_kwargs: Mapping[str, Any] = model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=(TOKENIZER, ENCODER),
        help="Overrides settings of the checkpoint's image processor.",
    )
    media_io_kwargs: Mapping[str, Any] = model_setting(
        default={},
        parse=parse_media_io_kwargs,
        metavar="JSON",
        stages=(TOKENIZER,),
        help='How videos are sampled: {"video": {"num_frames": N, "fps": RATE}}.',
    )
    limit_mm_per_prompt: Mapping[str, int] = model_setting(
        default={"image": DEFAULT_MEDIA_LIMIT},
        parse=parsers.media_limits,
        metavar="JSON",
        stages=(TOKENIZER,),
        help="The most pictures, recordings, videos or files in one request.",
    )
    max_image_pixels: int = model_setting(
        default=128_000_000,
        parse=parsers.positive_int,
        metavar="N",
        stages=(TOKENIZER,),
        help="The most pixels in a picture.",
    )
    max_request_pixels: int | None = model_setting(
        default=None,
        parse=parsers.positive_int,
        metavar="N",
        stages=(TOKENIZER,),
        help="The most pixels in all of a request's pictures. "
        f"By default {DEFAULT_REQUEST_PIXELS}, or --max-image-pixels if that is more.",
    )
    max_audio_seconds: float = model_setting(
        default=3 * 3600.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=(TOKENIZER,),
        help="The longest recording. Live audio has no limit.",
    )
    max_parallel_windows: int = model_setting(
        default=4,
        parse=parsers.positive_int,
        metavar="N",
        stages=(TOKENIZER,),
        help="Windows of long recordings at work at once. Each always has one.",
    )
    max_segment_seconds: float = model_setting(
        default=120.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=(TOKENIZER,),
        help="A streaming speech model starts afresh within this.",
    )
    max_encoder_streams: int = model_setting(
        default=8,
        parse=parsers.positive_int,
        metavar="N",
        stages=(ENCODER,),
        help="Streams that such a model's encoder holds at once. Others wait.",
    )


@dataclass(frozen=True, kw_only=True)
class FetchSettings:
    """Fetching media from URLs."""

    allowed_media_domains: tuple[str, ...] = model_setting(
        default=(),
        parse=parsers.domain,
        metavar="DOMAIN",
        stages=(TOKENIZER,),
        help="Fetch media from these hosts only.",
    )
    allowed_media_networks: tuple[str, ...] = model_setting(
        default=(),
        parse=parsers.ip_network,
        metavar="CIDR",
        stages=(TOKENIZER,),
        help="Private or local networks that media may be fetched from.",
    )
    media_proxy: str | None = model_setting(
        default=None,
        parse=parsers.proxy_url,
        metavar="URL",
        stages=(TOKENIZER,),
        help="Fetch media through this HTTP proxy.",
    )
    media_fetch_timeout: float = model_setting(
        default=10.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        stages=(TOKENIZER,),
        help="The time to fetch one URL, redirects included.",
    )
    max_media_redirects: int = model_setting(
        default=3,
        parse=parsers.non_negative_int,
        metavar="N",
        stages=(TOKENIZER,),
        help="Redirects to follow for one URL.",
    )


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    """Chat, sampling defaults and tools."""

    chat_template: str | None = model_setting(
        default=None,
        parse=str,
        metavar="PATH",
        stages=(TOKENIZER,),
        help="A file with a Jinja chat template, or the template itself.",
    )
    default_chat_template_kwargs: Mapping[str, Any] = model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=(TOKENIZER,),
        help="The template's variables where a request's chat_template_kwargs do not set them.",
    )
    generation_config: str = model_setting(
        default="auto",
        parse=str,
        metavar="SOURCE",
        stages=(TOKENIZER,),
        help="Where sampling defaults come from: auto (the checkpoint), vllm (nowhere) or a folder.",
    )
    override_generation_config: Mapping[str, Any] = model_setting(
        default={},
        parse=parsers.json_object,
        metavar="JSON",
        stages=(TOKENIZER,),
        help="Overrides those defaults.",
    )
    enable_auto_tool_choice: bool = model_setting(
        default=True,
        parse=parsers.boolean,
        stages=(TOKENIZER,),
        help="Let the model decide whether to call a tool.",
    )
    tool_call_parser: str | None = model_setting(
        default=None,
        parse=parsers.OneOf(*_TOOL_CALL_PARSERS),
        metavar="NAME",
        stages=(TOKENIZER,),
        help="The format of tool calls, by vLLM's name for it. By default, the chat template tells.",
    )
    reasoning_parser: str | None = model_setting(
        default=None,
        parse=parsers.OneOf(*_REASONING_PARSERS, "none"),
        metavar="NAME",
        stages=(TOKENIZER,),
        help="The format of reasoning, by vLLM's name for it, or none. By default, the chat template tells.",
    )
    scheduling_policy: str = model_setting(
        default="priority",
        parse=parsers.OneOf("priority", "fcfs"),
        metavar="POLICY",
        stages=(TOKENIZER,),
        help="priority, or fcfs to ignore the priority that requests give.",
    )
    strict_parameters: bool = setting(
        default=False,
        parse=parsers.boolean,
        commands=(GATEWAY, SERVE),
        help="Refuse a request that has an unknown field, rather than ignore the field.",
    )
