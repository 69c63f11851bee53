"""The settings of a server's ports, guards and telemetry. A group's docstring heads it in `--help`."""

from collections.abc import Sequence
from dataclasses import dataclass

from triptych.core.settings import parsers
from triptych.core.settings.declaration import (
    ALL_COMMANDS,
    COMPUTE_STAGES,
    GATEWAY,
    PUBLIC_API_COMMANDS,
    SERVE,
    STAGES,
    TOKENIZER,
    setting,
)
from triptych.core.sizes import GIB, MIB, parse_size


@dataclass(frozen=True, kw_only=True)
class AddressSettings:
    """Addresses."""

    host: str = setting(
        default="127.0.0.1",
        parse=str,
        metavar="HOST",
        commands=ALL_COMMANDS,
        help="The address to listen on.",
    )
    port: int = setting(
        default=8000,
        parse=parsers.port,
        metavar="PORT",
        commands=(GATEWAY, SERVE),
        help="The port of the OpenAI API.",
    )
    grpc_port: int = setting(
        default=50051,
        parse=parsers.port,
        metavar="PORT",
        commands=(*STAGES, SERVE),
        help="The gRPC port. With serve it counts up for further models.",
    )
    uds: str | None = setting(
        default=None,
        parse=str,
        metavar="PATH",
        commands=STAGES,
        help="Listen on this Unix socket. An encoder or a decoder then opens no port.",
    )
    shared_cores_file: str | None = setting(
        default=None,
        parse=str,
        metavar="PATH",
        commands=COMPUTE_STAGES,
        help="Stages on the same cores name the same file, and make room for each other.",
    )
    tokenizer_address: tuple[str, ...] = setting(
        default=(),
        parse=parsers.grpc_address,
        metavar="ADDRESS",
        commands=(GATEWAY,),
        help="Each model's tokenizers. A name stands for all its addresses.",
    )
    encoder_address: tuple[str, ...] = setting(
        default=(),
        parse=parsers.grpc_address,
        metavar="ADDRESS",
        commands=(TOKENIZER,),
        help="The encoders, each HOST:PORT or unix:PATH. Text needs none.",
    )
    decoder_address: tuple[str, ...] = setting(
        default=(),
        parse=parsers.grpc_address,
        metavar="ADDRESS",
        commands=(TOKENIZER,),
        help="The decoders, likewise. Encode needs none.",
    )


@dataclass(frozen=True, kw_only=True)
class FailoverSettings:
    """Failover and shutdown."""

    peer_timeout: float = setting(
        default=5.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        commands=PUBLIC_API_COMMANDS,
        help="A replica that is silent for so long is taken to be lost.",
    )
    failover_timeout: float = setting(
        default=60.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        commands=PUBLIC_API_COMMANDS,
        help="How long a request waits for a replica to come back.",
    )
    max_failovers: int = setting(
        default=3,
        parse=parsers.non_negative_int,
        metavar="N",
        commands=PUBLIC_API_COMMANDS,
        help="The replicas that a request may lose in a row, without progress.",
    )
    drain_timeout: float = setting(
        default=30.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        commands=ALL_COMMANDS,
        help="After SIGTERM, how long the requests under way may take.",
    )


@dataclass(frozen=True, kw_only=True)
class TelemetrySettings:
    """Metrics, logs and traces."""

    metrics_port: int | None = setting(
        default=None,
        parse=parsers.port,
        metavar="PORT",
        commands=STAGES,
        help="A port that serves only /metrics.",
    )
    metrics_from: tuple[str, ...] = setting(
        default=(),
        parse=parsers.grpc_address,
        metavar="ADDRESS",
        commands=(GATEWAY,),
        help="The gRPC addresses of stages whose metrics /metrics includes.",
    )
    log_format: str = setting(
        default="text",
        parse=parsers.OneOf("text", "json"),
        metavar="FORMAT",
        commands=ALL_COMMANDS,
        help="text or json.",
    )
    otlp_traces_endpoint: str | None = setting(
        default=None,
        parse=parsers.endpoint_url,
        metavar="URL",
        commands=ALL_COMMANDS,
        help="Send traces to this OTLP collector.",
    )
    log_level: str = setting(
        default="info",
        parse=parsers.OneOf("debug", "info", "warning", "error"),
        metavar="LEVEL",
        commands=ALL_COMMANDS,
        help="debug, info, warning or error.",
    )
    enable_log_requests: bool = setting(
        default=True,
        parse=parsers.boolean,
        commands=ALL_COMMANDS,
        help="Log one line for each request, without its prompt.",
    )
    disable_log_requests: bool = setting(
        default=False,
        parse=parsers.boolean,
        commands=ALL_COMMANDS,
        help="The older name of --no-enable-log-requests.",
    )
    disable_uvicorn_access_log: bool = setting(
        default=False,
        parse=parsers.boolean,
        commands=ALL_COMMANDS,
        help="Log no line for requests that came over HTTP.",
    )
    disable_log_stats: bool = setting(
        default=False,
        parse=parsers.boolean,
        commands=ALL_COMMANDS,
        help="Do not log the throughput and the queues every 10 s under load.",
    )


@dataclass(frozen=True, kw_only=True)
class ProxySettings:
    """Reverse proxies, browsers and the playground."""

    stream_keepalive_seconds: float = setting(
        default=45.0,
        parse=parsers.seconds,
        metavar="SECONDS",
        commands=(GATEWAY, SERVE),
        help="A stream that is silent for so long gets a comment. Until the first, a refusal has its status.",
    )
    root_path: str = setting(
        default="",
        parse=parsers.url_path,
        metavar="PATH",
        commands=(GATEWAY, SERVE),
        help="The path under which a proxy offers the routes.",
    )
    allowed_origins: Sequence[str] = setting(
        default=[],
        parse=parsers.cors_origins,
        metavar="JSON",
        commands=(GATEWAY, SERVE),
        help="The web origins that may call, such as '[\"*\"]'.",
    )
    allow_credentials: bool = setting(
        default=False,
        parse=parsers.boolean,
        commands=(GATEWAY, SERVE),
        help="Let those origins send cookies too.",
    )
    playground: bool = setting(
        default=True,
        parse=parsers.boolean,
        commands=(GATEWAY, SERVE),
        help="Serve a page at / on which to try the models.",
    )


@dataclass(frozen=True, kw_only=True)
class SecuritySettings:
    """API keys and TLS."""

    api_key: tuple[str, ...] = setting(
        default=(),
        parse=parsers.api_key,
        metavar="KEY",
        commands=PUBLIC_API_COMMANDS,
        help="Callers must give one of these keys.",
    )
    ssl_certfile: str | None = setting(
        default=None,
        parse=parsers.existing_file,
        metavar="PATH",
        commands=PUBLIC_API_COMMANDS,
        help="Serve REST and gRPC over TLS, with this PEM certificate chain.",
    )
    ssl_keyfile: str | None = setting(
        default=None,
        parse=parsers.existing_file,
        metavar="PATH",
        commands=PUBLIC_API_COMMANDS,
        help="The certificate's private key, unless the same file holds it.",
    )
    tokenizer_ca_file: str | None = setting(
        default=None,
        parse=parsers.existing_file,
        metavar="PATH",
        commands=(GATEWAY,),
        help="Call the tokenizers over TLS, trusting these PEM certificates.",
    )
    health_port: int | None = setting(
        default=None,
        parse=parsers.port,
        metavar="PORT",
        commands=(GATEWAY, SERVE),
        help="A port without TLS that serves only /health and /metrics.",
    )
    grpc_health_port: int | None = setting(
        default=None,
        parse=parsers.port,
        metavar="PORT",
        commands=(TOKENIZER, SERVE),
        help="A port without TLS that serves only gRPC health checks.",
    )


@dataclass(frozen=True, kw_only=True)
class LimitSettings:
    """Request limits."""

    max_request_bytes: int = setting(
        default=128 * MIB,
        parse=parsers.message_size,
        metavar="SIZE",
        commands=PUBLIC_API_COMMANDS,
        help="A body, a gRPC message, or all that a request has fetched.",
    )
    max_audio_bytes: int = setting(
        default=512 * MIB,
        parse=parse_size,
        metavar="SIZE",
        commands=PUBLIC_API_COMMANDS,
        help="A file to transcribe.",
    )
    max_queued_bytes: int = setting(
        default=1 * GIB,
        parse=parse_size,
        metavar="SIZE",
        commands=PUBLIC_API_COMMANDS,
        help="The requests that a service holds, together. More are refused.",
    )
    max_json_depth: int = setting(
        default=64,
        parse=parsers.json_depth,
        metavar="N",
        commands=PUBLIC_API_COMMANDS,
        help="Levels of nesting in a request's JSON.",
    )
