"""How many blocks a decoder has. On a GPU, that follows from a trial of its largest step."""

from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.sizes import MIB, format_size
from triptych.decoder.execution.group import Group
from triptych.decoder.execution.runner import ModelRunner, Order
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.plan import Chunk
from triptych.kernels.cuda.memory_budget import GpuMemoryBudget
from triptych.models.layers.language_model import LanguageModel
from triptych.models.planning.memory_plan import DEFAULT_KV_BYTES, GPU_SLACK_BYTES

EMBEDDING_BYTES = 128 * MIB
"""Room for embeddings; up to eight times as much beside a large KV cache. One request may exceed it."""
_COSTLIEST = SamplingParams(
    1, temperature=1, top_p=0.5, repetition_penalty=2, logprobs=20, no_speech_token_id=0
)


def plan_capacity(
    model: LanguageModel,
    settings: Settings,
    context_length: int,
    budget: GpuMemoryBudget | None,
    group: Group | None,
) -> Capacity:
    kernels, spec = model.kernels, model.cache_spec
    block_bytes, cross_blocks = kernels.block_bytes(spec), cdiv(spec.cross_length, kernels.block_size)

    def with_blocks(blocks: int) -> Capacity:
        rows = EMBEDDING_BYTES // (model.hidden_size * kernels.dtype.itemsize)
        return Capacity(
            blocks=blocks,
            block_size=kernels.block_size,
            step_tokens=settings.token_budget,
            step_requests=min(settings.max_num_seqs, settings.token_budget),
            context_length=context_length,
            embedding_tokens=min(max(rows, blocks * kernels.block_size), 8 * rows),
            cross_blocks=cross_blocks,
            prefix_caching=settings.enable_prefix_caching,
            window=spec.window,
        )

    least = (cross_blocks + 1) * block_bytes
    asked = (with_blocks(1).most_blocks + cross_blocks) * block_bytes if settings.max_model_len else least
    size = settings.kv_cache_memory_bytes
    if size is not None and size < least:
        raise StartupError(
            f"--kv-cache-memory-bytes is {format_size(size)}, "
            f"but this model's shortest request needs {format_size(least)}"
        )
    if not budget:
        return with_blocks((size or max(DEFAULT_KV_BYTES, asked)) // block_bytes)

    trial = with_blocks(cdiv(settings.token_budget, kernels.block_size) + cross_blocks)
    budget.reset_peak()
    run_largest_step(ModelRunner(model, trial, group), model, trial)
    room = budget.headroom + trial.blocks * block_bytes - GPU_SLACK_BYTES
    budget.reset_peak()
    if room < (size or asked):
        raise StartupError(
            f"the GPU has {format_size(max(room, 0))} left for a KV cache of {format_size(size or asked)}; "
            "raise --gpu-memory-utilization, or lower --max-model-len or --max-num-seqs"
        )
    return with_blocks((size or room) // block_bytes)


def smallest_prompt(model: LanguageModel) -> Prompt:
    rows = model.cache_spec.cross_length
    return Prompt((0,), (MediaSpan("warm-up", 0, rows, SpanUse.CROSS_ATTEND),) if rows else ())


def run_largest_step(runner: ModelRunner, model: LanguageModel, capacity: Capacity) -> None:
    """Every request uses the first block, since nobody reads the results."""
    length, longer = divmod(capacity.step_tokens, capacity.step_requests)
    chunks = []
    for index in range(capacity.step_requests):
        runner.add(index, Order(smallest_prompt(model), _COSTLIEST))
        tokens = [0] * min(length + (index < longer), capacity.longest_request - 1)
        blocks = [0] * cdiv(len(tokens), capacity.block_size)
        chunks.append(Chunk(index, 0, tokens, blocks, [0] * capacity.cross_blocks, False, True))
    runner.execute(chunks)
    for chunk in chunks:
        runner.remove(chunk.request_id)
