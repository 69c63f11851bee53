"""vLLM's flags that have no setting here. Each is refused, or ignored with a line saying so."""

from dataclasses import dataclass

from triptych.core.errors import StartupError


@dataclass(frozen=True)
class Foreign:
    reason: str
    is_switch: bool = False
    harmless: tuple[str, ...] | None = None
    """The values that are ignored; others are refused. None means all."""
    short: str = ""


def _switch(reason: str) -> Foreign:
    return Foreign(reason, is_switch=True)


def _refused(reason: str, *harmless: str, short: str = "") -> Foreign:
    return Foreign(reason, harmless=harmless, short=short)


def _refused_switch(reason: str) -> Foreign:
    return Foreign(reason, is_switch=True, harmless=("false",))


_NO_LOGS = "requests and statistics are not logged"
_ONE_MACHINE = "only --tensor-parallel-size divides a model, on one machine"
_NO_LORA = "there is no LoRA; merge the adapter into the weights"
_OWN_TOKENIZER = "the checkpoint's own tokenizer is used"

VLLM_FLAGS = {
    "trust_remote_code": _switch("no code from a checkpoint is ever run"),
    "enable_chunked_prefill": _switch("prompts are always computed in chunks"),
    "compilation_config": Foreign("nothing is compiled with torch; see --enforce-eager"),
    "swap_space": Foreign("a preempted request is recomputed"),
    "block_size": Foreign("the kernels choose it"),
    "async_scheduling": _switch("there is one scheduler"),
    "distributed_executor_backend": Foreign(_ONE_MACHINE),
    "disable_custom_all_reduce": _switch(_ONE_MACHINE),
    "disable_log_requests": _switch(_NO_LOGS),
    "enable_log_requests": _switch(_NO_LOGS),
    "disable_log_stats": _switch(_NO_LOGS),
    "disable_uvicorn_access_log": _switch(_NO_LOGS),
    "max_log_len": Foreign(_NO_LOGS),
    "uvicorn_log_level": Foreign("see --log-level"),
    "enable_request_id_headers": _switch("X-Request-Id is always sent"),
    "enable_prompt_tokens_details": _switch("usage always reports cached tokens"),
    "chat_template_content_format": Foreign("the form that the template needs is found by trying it"),
    "guided_decoding_backend": Foreign("structured output always uses llguidance"),
    "mm_processor_cache_gb": Foreign("see --encoder-cache-bytes"),
    "seed": Foreign("give a seed with each request"),
    "pipeline_parallel_size": _refused(_ONE_MACHINE, "1", short="-pp"),
    "data_parallel_size": _refused(_ONE_MACHINE, "1", short="-dp"),
    "load_format": _refused(
        "only safetensors are read, in the format that their tensors show",
        "auto",
        "safetensors",
        "bitsandbytes",
    ),
    "cpu_offload_gb": _refused("a stage's weights are all on its device; see --encoder-device", "0"),
    "task": _refused("models only generate and transcribe", "auto", "generate", "transcription"),
    "runner": _refused("models only generate and transcribe", "auto", "generate"),
    "tokenizer": _refused(_OWN_TOKENIZER),
    "tokenizer_mode": _refused(_OWN_TOKENIZER, "auto"),
    "max_logprobs": _refused("the limit is 20", "20"),
    "rope_scaling": _refused("give it in --hf-overrides"),
    "hf_token": _refused("set HF_TOKEN, which other users of the machine cannot read"),
    "enable_lora": _refused_switch(_NO_LORA),
    "lora_modules": _refused(_NO_LORA),
    "speculative_config": _refused("there is no speculative decoding"),
    "reasoning_parser": _refused("reasoning stays in the answer's content"),
    "allowed_local_media_path": _refused("a request never reads the server's files"),
    "allowed_methods": _refused("an allowed origin may use every route", '["*"]'),
    "allowed_headers": _refused("an allowed origin may send any header", '["*"]'),
    "ssl_ca_certs": _refused("clients' certificates are not checked; use --api-key"),
    "ssl_cert_reqs": _refused("clients' certificates are not checked; use --api-key", "0"),
    "middleware": _refused("there are no plug-ins"),
}


def review(name: str, value: str) -> str:
    """The line that says that the flag is ignored. Raises if ignoring it would mislead."""
    foreign, flag = VLLM_FLAGS[name], "--" + name.replace("_", "-")
    if foreign.harmless is not None and value.strip().lower() not in foreign.harmless:
        only = f" other than {foreign.harmless[0]}" if foreign.harmless and not foreign.is_switch else ""
        raise StartupError(f"{flag}{only} is not supported: {foreign.reason}")
    return f"{flag} is ignored: {foreign.reason}"
