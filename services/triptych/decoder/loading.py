"""Builds an engine: loads the language model, sizes its KV cache, and runs a first step."""

import logging
import os
from dataclasses import replace

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.core.settings.speculative_config import ngram_config
from triptych.core.shared_cores import SharedCores
from triptych.core.sizes import format_size
from triptych.decoder.engine import Engine
from triptych.decoder.execution.model_runner import ModelRunner
from triptych.decoder.execution.worker_group import WorkerGroup
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.warm_up import profile_run, warm_up
from triptych.kernels.cuda.memory_budget import GpuMemoryBudget, reporting_out_of_memory
from triptych.kernels.selection import load_kernels
from triptych.models.family import Family
from triptych.models.layers import kv_cache
from triptych.models.layers.language_model import LanguageModel
from triptych.models.planning.kv_cache_memory import default_cpu_cache_bytes
from triptych.models.planning.memory_plan import GPU_SLACK_BYTES, max_embedding_tokens
from triptych.models.planning.speculation import speculation_note, why_no_drafts

logger = logging.getLogger(__name__)

_GPU_STEP_OVERHEAD_TOKENS = 64
"""An estimate. A GPU does far more arithmetic than a CPU in the time that it takes to read a weight."""


@reporting_out_of_memory("decoder")
def load_engine(family: Family, settings: Settings) -> Engine:
    """Returns an engine that has run a step, with its tensor-parallel workers if it has any."""
    tp_size = settings.tensor_parallel_size
    if settings.context_length(family.context_length) < 2:
        raise StartupError("--max-model-len must be at least 2")
    if note := speculation_note(family, settings):
        logger.warning("%s", note)
    if why_no_drafts(family):
        settings = replace(settings, speculative_config={})
    workers = None
    if tp_size > 1:
        workers = WorkerGroup(replace(settings, model=str(family.checkpoint.folder), revision=None))
    kernels = load_kernels(settings, family.dtype(settings), family.kv_cache_layout(tp_size).main_spec)
    budget = GpuMemoryBudget.from_settings(settings)
    logger.info("loading the language model for the kernels: %s", kernels.name)
    tp_group = workers.tp_group if workers else None
    model = family.load_language_model(kernels, family.max_step_tokens(settings), tp_group)
    if workers:
        if settings.is_on_gpu:
            workers.on_failure = _exit_at_once
        workers.connect(kernels.device)

    config = make_scheduler_config(model, settings, _num_kv_blocks(model, settings, budget, workers))
    logger.info(
        "warming up, with a KV cache of %d tokens and requests of up to %d",
        config.num_blocks * config.block_size // model.kv_cache_layout.slots_per_token,
        config.max_request_len,
    )
    engine = Engine(model, config, SharedCores.from_settings(settings), workers)
    if budget:
        # torch keeps the memory of this peak, so another process cannot take it later.
        profile_run(engine.model_runner, model, config)
    warm_up(engine, model)
    return engine


def _exit_at_once(cause: str) -> None:
    """Ends a start in which a worker has died. NCCL would keep this rank waiting for it for ten minutes."""
    logger.error("%s", cause)
    os._exit(1)


def make_scheduler_config(model: LanguageModel, settings: Settings, num_blocks: int) -> SchedulerConfig:
    """Returns the scheduler's limits for a model, the server's settings and a KV cache of `num_blocks`."""
    kernels = model.kernels
    layout = model.kv_cache_layout
    num_cache_tokens = num_blocks * kernels.block_size // layout.slots_per_token
    bytes_per_embedding = model.spec.media_width * kernels.dtype.itemsize
    max_model_len = settings.context_length(int(model.spec.max_position_embeddings))
    config = SchedulerConfig(
        num_blocks=num_blocks,
        block_size=kernels.block_size,
        kv_cache_groups=layout.all_groups(kv_cache.block_bytes(kernels, layout)),
        max_num_batched_tokens=settings.token_budget,
        max_num_seqs=min(settings.max_num_seqs, settings.token_budget),
        # The scheduler keeps the last position for an output token, which pooling does not have.
        max_model_len=max_model_len + model.is_pooled,
        max_embedding_tokens=max_embedding_tokens(num_cache_tokens, bytes_per_embedding),
        max_bidirectional_tokens=int(model.spec.max_bidirectional_tokens),
        enable_prefix_caching=settings.enable_prefix_caching,
        speculation=ngram_config(settings.speculative_config),
    )
    return replace(config, step_overhead_tokens=_GPU_STEP_OVERHEAD_TOKENS) if settings.is_on_gpu else config


def _num_kv_blocks(
    model: LanguageModel, settings: Settings, budget: GpuMemoryBudget | None, workers: WorkerGroup | None
) -> int:
    """Sizes the KV cache: as the flag says, by default on a CPU, or to what a GPU's profile run leaves."""
    block_bytes = kv_cache.block_bytes(model.kernels, model.kv_cache_layout)
    limits = make_scheduler_config(model, settings, num_blocks=0)
    min_bytes = limits.num_blocks_needed(1) * block_bytes
    given_bytes = settings.kv_cache_memory_bytes
    if given_bytes is not None and given_bytes < min_bytes:
        raise StartupError(
            f"--kv-cache-memory-bytes is {format_size(given_bytes)}, "
            f"but this model's shortest request needs {format_size(min_bytes)}"
        )
    if settings.max_model_len:
        min_bytes = limits.num_blocks_needed(limits.max_model_len) * block_bytes
    if not budget:
        return (given_bytes or default_cpu_cache_bytes(model.kv_cache_layout, min_bytes)) // block_bytes

    profile_config = make_scheduler_config(model, settings, limits.num_blocks_needed(limits.max_step_tokens))
    budget.reset_peak()
    profile_run(ModelRunner(model, profile_config, workers), model, profile_config)
    free_bytes = budget.headroom + profile_config.num_blocks * block_bytes - GPU_SLACK_BYTES
    budget.reset_peak()
    needed_bytes = given_bytes or min_bytes
    if free_bytes < needed_bytes:
        raise StartupError(
            f"the GPU has {format_size(max(free_bytes, 0))} left "
            f"for a KV cache of {format_size(needed_bytes)}; "
            "raise --gpu-memory-utilization, or lower --max-model-len or --max-num-seqs"
        )
    return (given_bytes or free_bytes) // block_bytes
