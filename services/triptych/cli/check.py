"""`triptych check`: reports what starting a server would find, from configs and safetensors headers."""

from collections import Counter
from collections.abc import Iterator

import click

from triptych.checkpoints.quantization_config import describe_quantization
from triptych.core.kv_cache_spec import cdiv
from triptych.core.machine import processor_flags
from triptych.core.settings import DECODER, ENCODER, GATEWAY, Settings
from triptych.core.sizes import MIB, format_size
from triptych.models.family import Family
from triptych.models.planning.inspection import inspect
from triptych.models.planning.kv_cache_memory import (
    kv_bytes_per_request,
    kv_cache_bytes,
    kv_cache_tokens,
    max_running_requests,
    recurrent_state_bytes,
)
from triptych.models.planning.machine import THIS_MACHINE, Machine
from triptych.models.planning.memory_plan import (
    KV_CACHE,
    MAPPED_FILES,
    Plan,
    format_parts,
    gateway_plan,
    gpu_plan,
    host_plan,
    replicas,
)
from triptych.models.planning.placement import place
from triptych.models.planning.quantized_memory import keeps_4bit_codes
from triptych.models.planning.speculation import speculation_note
from triptych.models.planning.transient_memory import Transient, gateway_transients, stage_transients
from triptych.models.registry import describe_support, open_family


def check(models: list[Settings], machine: Machine = THIS_MACHINE) -> None:
    """Prints each model's memory plan. Raises StartupError if its tensors or the plan do not fit."""
    opened = [(open_family(settings, weights=False), settings) for settings in models]
    for family, settings in opened:
        _check_tensors(family, settings)
    host_total = Counter(gateway_plan())
    gpu_bytes = 0
    for (family, settings), settings_by_stage in zip(opened, place(opened, machine=machine), strict=True):
        click.echo(f"The plan for {settings.model}:")
        for stage, stage_settings in settings_by_stage.items():
            num_replicas = replicas(family, settings)[stage]
            for purpose, num_bytes in host_plan(stage, family, stage_settings).items():
                host_total[purpose] += num_replicas * num_bytes
            gpu_bytes += num_replicas * sum(_filled_gpu_plan(stage, family, stage_settings, machine).values())
            for line in _describe_stage(stage, family, stage_settings, machine):
                click.echo(f"  {line}")
        compute_settings = settings_by_stage.get(DECODER) or settings_by_stage[ENCODER]
        if suggestion := suggest_quantization(family, compute_settings, processor_flags()):
            click.echo(f"  {suggestion}")
    click.echo("For all models:")
    for line in _describe_process(GATEWAY, gateway_plan(), gateway_transients(models[0])):
        click.echo(f"  {line}")
    mapped_bytes = host_total.pop(MAPPED_FILES, 0)
    total = (
        f"  total: {format_size(host_total.total())}, of {format_size(machine.available_bytes())} available"
    )
    click.echo(f"{total}, besides {format_size(mapped_bytes)} of {MAPPED_FILES}" if mapped_bytes else total)
    if gpu_bytes:
        [gpu, *_], _ = machine.find_devices()
        click.echo(
            f"  total on the {gpu.name}: {format_size(gpu_bytes)}, of {format_size(gpu.free_bytes)} available"
        )
    which = "this" if machine == THIS_MACHINE else "that"
    click.echo(f"The tensors fit the config, and the plan fits {which} machine.")


def suggest_quantization(family: Family, settings: Settings, cpu_flags: set[str]) -> str | None:
    """Names the `--quantization` that is fastest for a checkpoint on this processor, if none is given."""
    if (
        family.quantization
        or settings.is_on_gpu
        or not settings.uses_tuned_kernels
        or "avx2" not in cpu_flags
    ):
        return None
    instructions = "VNNI" if cpu_flags & {"avx512_vnni", "avx_vnni"} else "AVX2 but no VNNI"
    value = "int4" if keeps_4bit_codes(family.checkpoint) else "int8"
    return f"this processor has {instructions}: --quantization {value} would be faster, at a small loss"


def _check_tensors(family: Family, settings: Settings) -> None:
    findings = inspect(family)
    checkpoint = family.checkpoint
    size = format_size(sum(tensor.nbytes for tensor in checkpoint.tensors.values()))
    click.echo(
        f"{settings.model}: {checkpoint.config['model_type']}, {len(checkpoint.tensors)} tensors, {size}"
    )
    click.echo(f"  {describe_support(family)}")
    if pooler := family.pooler:
        result = "a score" if pooler.task == "score" else f"{family.language_model.hidden_size} dimensions"
        click.echo(f"  a pooling model: {result} for up to {family.context_length:,} tokens")
    if quantization := describe_quantization(checkpoint):
        click.echo(f"  quantised with {quantization}")
    if (settings.max_model_len or 0) > family.context_length:
        click.echo(
            f"  warning: --max-model-len is past this model's limit, so {family.context_length:,} applies"
        )
    if note := speculation_note(family, settings):
        click.echo(f"  warning: {note}")
    for line in findings.unexpected:
        click.echo(f"  warning: {line}")
    findings.require_none(family)
    checkpoint.require_tokenizer()


def _filled_gpu_plan(stage: str, family: Family, settings: Settings, machine: Machine) -> Plan:
    """Returns `gpu_plan`, in which a KV cache of no given size takes the rest of the decoder's share."""
    plan = gpu_plan(stage, family, settings)
    if plan and stage == DECODER and not settings.kv_cache_memory_bytes:
        devices, _ = machine.find_devices()
        share_bytes = int((settings.gpu_memory_utilization or 0) * devices[0].total_bytes)
        plan[KV_CACHE] += share_bytes - sum(plan.values())
    return plan


def _describe_stage(stage: str, family: Family, settings: Settings, machine: Machine) -> Iterator[str]:
    """Yields the lines of one stage's plan."""
    num_replicas = replicas(family, settings)[stage]
    name = f"{stage} (each of {num_replicas})" if num_replicas > 1 else stage
    transients = stage_transients(stage, family, settings)
    yield from _describe_process(name, host_plan(stage, family, settings), transients)

    on_gpu = _filled_gpu_plan(stage, family, settings, machine)
    if on_gpu:
        devices, _ = machine.find_devices()
        yield f"{name}, on the {devices[0].name}: {_format_plan(on_gpu)}"
    if stage == DECODER:
        cache_bytes = on_gpu.get(KV_CACHE) or kv_cache_bytes(family, settings)
        yield from _describe_concurrency(family, settings, cache_bytes)


def _describe_process(name: str, plan: Plan, transients: list[Transient]) -> Iterator[str]:
    """Yields a line on a process's main memory, and one on its peak if requests can raise it."""
    yield f"{name}: {_format_plan(plan)}"
    added = {transient.purpose: transient.num_bytes for transient in transients}
    if any(added.values()):
        peak_bytes = sum(plan.values()) + sum(added.values())
        yield f"  at its peak: {format_size(peak_bytes)} (with {format_parts(added)})"


def _format_plan(plan: Plan) -> str:
    return f"{format_size(sum(plan.values()))} ({format_parts(plan)})"


def _describe_concurrency(family: Family, settings: Settings, cache_bytes: int) -> Iterator[str]:
    """Yields lines on how many tokens and full-length requests a KV cache of this size holds."""
    num_tokens = kv_cache_tokens(family, settings, cache_bytes)
    max_model_len = settings.context_length(family.context_length)
    request_bytes = kv_bytes_per_request(family, settings, max_model_len)
    num_requests = cache_bytes / request_bytes
    concurrency = f"{num_requests:.1f} requests of {max_model_len:,} at once"
    yield f"KV blocks for about {num_tokens:,} tokens: {concurrency}"
    if state_bytes := recurrent_state_bytes(family, settings):
        max_running = max_running_requests(family, settings, cache_bytes)
        yield (
            f"each request also takes {format_size(state_bytes)} of them for its recurrent state, "
            f"so at most {max_running:,} run at once"
        )
    if num_requests < 1:
        flag = f"{KV_CACHE} {cdiv(request_bytes, MIB)}MiB"
        yield f"a request can be only as long as the cache; one of {max_model_len:,} needs {flag}"
