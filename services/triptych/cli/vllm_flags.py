"""The flags of `vllm serve` that have no setting here. Each is rejected, or ignored with a note."""

from dataclasses import dataclass

import click

from triptych.core.errors import StartupError
from triptych.core.settings import flag


@dataclass(frozen=True)
class VllmFlag:
    """How to handle one vLLM flag that has no equivalent setting."""

    reason: str
    """Why the flag is ignored or rejected, as shown to the user."""
    is_boolean: bool = False
    ignored_values: tuple[str, ...] | None = None
    """The values that are safe to ignore; any other is rejected. None means that every value is ignored."""
    short_flag: str = ""


def _ignored(reason: str) -> VllmFlag:
    return VllmFlag(reason)


def _ignored_boolean(reason: str) -> VllmFlag:
    return VllmFlag(reason, is_boolean=True)


def _rejected(reason: str, *, unless: tuple[str, ...] = (), short_flag: str = "") -> VllmFlag:
    return VllmFlag(reason, ignored_values=unless, short_flag=short_flag)


def _rejected_boolean(reason: str) -> VllmFlag:
    return VllmFlag(reason, is_boolean=True, ignored_values=("false",))


_ONE_MACHINE = "only --tensor-parallel-size divides a model, on one machine"
_NO_LORA = "there is no LoRA; merge the adapter into the weights"
_SEE_RUNNER = "a checkpoint's files and --runner decide whether it generates, embeds or reranks"
_OWN_TOKENIZER = "the checkpoint's own tokenizer is used"

VLLM_FLAGS = {
    "trust_remote_code": _ignored_boolean("no code from a checkpoint is ever run"),
    "enable_chunked_prefill": _ignored_boolean("prompts are always computed in chunks"),
    "compilation_config": _ignored("nothing is compiled with torch; see --enforce-eager"),
    "swap_space": _ignored("a preempted request is recomputed"),
    "block_size": _ignored("the kernels choose it"),
    "async_scheduling": _ignored_boolean("there is one scheduler"),
    "distributed_executor_backend": _ignored(_ONE_MACHINE),
    "disable_custom_all_reduce": _ignored_boolean(_ONE_MACHINE),
    "max_log_len": _ignored("prompts are never logged"),
    "uvicorn_log_level": _ignored("see --log-level"),
    "enable_request_id_headers": _ignored_boolean("X-Request-Id is always sent"),
    "enable_prompt_tokens_details": _ignored_boolean("usage always reports cached tokens"),
    "chat_template_content_format": _ignored("the form that the template needs is found by trying it"),
    "guided_decoding_backend": _ignored("structured output always uses llguidance"),
    "mm_processor_cache_gb": _ignored("see --encoder-cache-bytes"),
    "mm_processor_cache_type": _ignored("see --encoder-cache-bytes"),
    "mm_encoder_tp_mode": _ignored("towers run whole in the encoder; see --encoder-replicas"),
    "skip_mm_profiling": _ignored_boolean("the encoder's memory is planned apart; see triptych check"),
    "disable_chunked_mm_input": _ignored_boolean("media that must be prefilled whole always is"),
    "allowed_local_media_path": _ignored(
        "a request never reads the server's files, and file URLs are refused"
    ),
    "enable_expert_parallel": _ignored_boolean("--tensor-parallel-size divides each expert"),
    "mamba_cache_mode": _ignored("recurrent states always take part in the prefix cache"),
    "max_cudagraph_capture_size": _ignored("the kernels choose the sizes; see --enforce-eager"),
    "enable_reasoning": _ignored_boolean("--reasoning-parser is enough"),
    "seed": _ignored("give a seed with each request"),
    "pipeline_parallel_size": _rejected(_ONE_MACHINE, unless=("1",), short_flag="-pp"),
    "data_parallel_size": _rejected("see --decoder-replicas", unless=("1",), short_flag="-dp"),
    "load_format": _rejected(
        "only safetensors are read, in the format that their tensors show",
        unless=("auto", "safetensors", "bitsandbytes"),
    ),
    "cpu_offload_gb": _rejected(
        "a stage's weights are all on its device; see --encoder-device", unless=("0",)
    ),
    "task": _rejected(
        _SEE_RUNNER, unless=("auto", "generate", "transcription", "embed", "embedding", "score")
    ),
    "convert": _rejected(_SEE_RUNNER, unless=("auto", "none", "embed", "classify")),
    "pooler_config": _rejected("the checkpoint's sentence-transformers files give the pooling"),
    "tokenizer": _rejected(_OWN_TOKENIZER),
    "tokenizer_mode": _rejected(_OWN_TOKENIZER, unless=("auto",)),
    "max_logprobs": _rejected("the limit is 20", unless=("20",)),
    "hf_token": _rejected("set HF_TOKEN, which other users of the machine cannot read"),
    "enable_lora": _rejected_boolean(_NO_LORA),
    "lora_modules": _rejected(_NO_LORA),
    "allowed_methods": _rejected("an allowed origin may use every route", unless=('["*"]',)),
    "allowed_headers": _rejected("an allowed origin may send any header", unless=('["*"]',)),
    "ssl_ca_certs": _rejected("clients' certificates are not checked; use --api-key"),
    "ssl_cert_reqs": _rejected("clients' certificates are not checked; use --api-key", unless=("0",)),
    "middleware": _rejected("there are no plug-ins"),
}
"""The handling of each flag, by its name with underscores."""


def ignore_or_reject(name: str, value: str) -> None:
    """Prints a note that one of `VLLM_FLAGS` is ignored, or raises `StartupError` if its value matters."""
    vllm_flag = VLLM_FLAGS[name]
    spelling = flag(name)
    ignored_values = vllm_flag.ignored_values
    if ignored_values is None or value.strip().lower() in ignored_values:
        click.echo(f"note: {spelling} is ignored: {vllm_flag.reason}", err=True)
        return
    if ignored_values and not vllm_flag.is_boolean:
        spelling += f" other than {ignored_values[0]}"
    raise StartupError(f"{spelling} is not supported: {vllm_flag.reason}")
