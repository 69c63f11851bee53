"""`triptych check`: what a start would find, from configs and safetensors headers alone."""

from collections.abc import Iterator

import click

from triptych.core.settings import DECODER, Settings
from triptych.core.sizes import format_size
from triptych.models.family import Family
from triptych.models.inspection import inspect
from triptych.models.memory_plan import kv_tokens, replicas, require_memory, stage_plan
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
        for line in _plan(family, settings):
            click.echo(f"  {line}")
    require_memory(opened)
    click.echo("The tensors fit the config, and the plan fits this machine.")


def _plan(family: Family, settings: Settings) -> Iterator[str]:
    for stage, count in replicas(family, settings).items():
        plan = stage_plan(stage, family, settings)
        parts = ", ".join(f"{format_size(size)} for {purpose}" for purpose, size in plan.items())
        if count:
            each = f" (each of {count})" if count > 1 else ""
            yield f"{stage}{each}: {format_size(sum(plan.values()))} ({parts})"
        if stage == DECODER:
            yield from _concurrency(family, settings)


def _concurrency(family: Family, settings: Settings) -> Iterator[str]:
    tokens, context, text = (
        kv_tokens(family, settings),
        settings.context_length(family.context_length),
        family.text,
    )
    held = (
        min(context, text.window + settings.max_num_batched_tokens if text.window else context)
        + text.cross_length
    )
    yield f"KV blocks for about {tokens:,} tokens: {tokens / held:.1f} requests of {context:,} at once"
    if tokens < held:
        yield f"a request can be only as long as the cache; --max-model-len {context} makes room for one"
