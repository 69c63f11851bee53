"""From a checkpoint to an engine that has run a step."""

import logging
from dataclasses import replace

import torch

from triptych.core.errors import StartupError
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.shared_cores import SharedCores
from triptych.decoder.engine import Engine
from triptych.decoder.execution.group import Group
from triptych.decoder.execution.runner import Order
from triptych.decoder.sizing import plan_capacity, run_largest_step, smallest_prompt
from triptych.kernels.cuda.memory_budget import GpuMemoryBudget, reporting_out_of_memory
from triptych.kernels.selection import load_kernels
from triptych.models.family import Family
from triptych.models.layers.language_model import LanguageModel

logger = logging.getLogger(__name__)

_WARM_UP_ID = -1


@reporting_out_of_memory("decoder")
def load_engine(family: Family, settings: Settings) -> Engine:
    ranks, context_length = settings.tensor_parallel_size, settings.context_length(family.context_length)
    if context_length < 2:
        raise StartupError("--max-model-len must be at least 2")
    group = (
        Group(replace(settings, model=str(family.checkpoint.folder), revision=None)) if ranks > 1 else None
    )
    kernels = load_kernels(settings, family.dtype(settings), family.cache_spec(ranks))
    budget = GpuMemoryBudget.of(settings)
    logger.info("loading the language model for the kernels: %s", kernels.name)
    model = family.load_language_model(kernels, settings.token_budget, group.ranks if group else None)
    if group:
        group.assemble(kernels.device)
    capacity = plan_capacity(model, settings, context_length, budget, group)
    logger.info(
        "warming up, with a KV cache of %d tokens and requests of up to %d",
        capacity.blocks * capacity.block_size,
        capacity.longest_request,
    )
    engine = Engine(model, capacity, SharedCores(settings.shared_cores_file), group)
    if budget:
        # torch keeps the memory of this peak, so a neighbour cannot take it later.
        run_largest_step(engine.runner, model, capacity)
    _warm_up(engine, model)
    return engine


def _warm_up(engine: Engine, model: LanguageModel) -> None:
    engine.add(_WARM_UP_ID, Order(prompt := smallest_prompt(model), SamplingParams(max_tokens=1)))
    for span in prompt.spans:
        engine.scheduler.schedule()
        engine.supply(_WARM_UP_ID, 0, torch.zeros(span.num_embeds, model.hidden_size))
    for failure in engine.run(engine.scheduler.schedule()).failures.values():
        raise StartupError(f"the decoder's warm-up failed: {failure}")
