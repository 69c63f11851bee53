"""`triptych check`: what a start would find, from configs and safetensors headers alone."""

from collections.abc import Iterator

import click

from triptych.core.settings import DECODER, Settings
from triptych.core.sizes import MIB, format_size
from triptych.kernels.cuda.devices import find_devices
from triptych.models.family import Family
from triptych.models.planning.inspection import inspect
from triptych.models.planning.memory_plan import (
    KV_CACHE,
    Plan,
    gpu_plan,
    host_plan,
    kv_bytes_per_token,
    kv_cache_bytes,
    replicas,
)
from triptych.models.planning.placement import place
from triptych.models.registry import open_family


def check(models: list[Settings]) -> None:
    opened = [(open_family(settings, weights=False), settings) for settings in models]
    for family, settings in opened:
        findings, checkpoint = inspect(family), family.checkpoint
        size = format_size(sum(tensor.size for tensor in checkpoint.tensors.values()))
        click.echo(
            f"{settings.model}: {checkpoint.config['model_type']}, {len(checkpoint.tensors)} tensors, {size}"
        )
        for line in findings.unexpected:
            click.echo(f"  warning: {line}")
        findings.require_none(family)
        checkpoint.require_tokenizer()
    for (family, settings), stages in zip(opened, place(opened), strict=True):
        click.echo(f"The plan for {settings.model}:")
        for stage, own in stages.items():
            for line in _describe(stage, family, own):
                click.echo(f"  {line}")
    click.echo("The tensors fit the config, and the plan fits this machine.")


def _describe(stage: str, family: Family, settings: Settings) -> Iterator[str]:
    count, on_gpu = replicas(family, settings)[stage], gpu_plan(stage, family, settings)
    name = f"{stage} (each of {count})" if count > 1 else stage
    yield f"{name}: {_sizes(host_plan(stage, family, settings))}"
    if on_gpu:
        card = find_devices()[0][0]
        if stage == DECODER and not settings.kv_cache_memory_bytes:
            on_gpu[KV_CACHE] += int((settings.gpu_memory_utilization or 0) * card.total) - sum(
                on_gpu.values()
            )
        yield f"{name}, on the {card.name}: {_sizes(on_gpu)}"
    if stage == DECODER:
        yield from _concurrency(family, settings, on_gpu.get(KV_CACHE) or kv_cache_bytes(family, settings))


def _sizes(plan: Plan) -> str:
    parts = ", ".join(f"{format_size(size)} for {purpose}" for purpose, size in plan.items() if size)
    return f"{format_size(sum(plan.values()))} ({parts})"


def _concurrency(family: Family, settings: Settings, cache_bytes: int) -> Iterator[str]:
    tokens, text = cache_bytes // kv_bytes_per_token(family, settings), family.text
    context = settings.context_length(family.context_length)
    held = min(context, text.window + settings.token_budget if text.window else context) + text.cross_length
    yield f"KV blocks for about {tokens:,} tokens: {tokens / held:.1f} requests of {context:,} at once"
    if tokens < held:
        needed = -(-held * kv_bytes_per_token(family, settings) // MIB)
        yield f"a request can be only as long as the cache; one of {context:,} needs {KV_CACHE} {needed}MiB"
