"""Drives a scheduler with a few integers and no model."""

from dataclasses import replace

from triptych.core.kv_cache_spec import (
    CrossAttentionGroup,
    KVCacheGroup,
    RecurrentStateGroup,
    SlidingWindowGroup,
)
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.request import EngineRequest
from triptych.decoder.scheduling.scheduler import Scheduler

FULL = KVCacheGroup((0,))
WINDOW = SlidingWindowGroup((1,), sliding_window=6)
CROSS = CrossAttentionGroup((0,), num_encoder_tokens=8)
STATE = RecurrentStateGroup((1,), num_blocks=3)
CONFIG = SchedulerConfig(
    num_blocks=32,
    block_size=4,
    kv_cache_groups=(FULL,),
    max_num_batched_tokens=64,
    max_num_seqs=8,
    max_model_len=64,
    max_embedding_tokens=99,
)
SAMPLED = 7


def make_scheduler(**changes):
    return Scheduler(replace(CONFIG, **changes))


def add(
    scheduler,
    request_id,
    length,
    *spans,
    max_tokens=50,
    token=1,
    salt="",
    stop=(),
    output=None,
    parent="",
    priority=0,
):
    prompt = Prompt((token,) * length, spans, salt)
    request = EngineRequest(
        request_id, prompt, SamplingParams(max_tokens, stop_token_ids=stop, priority=priority), output, parent
    )
    scheduler.add_request(request)
    return request


def step(scheduler):
    """Runs a step, and returns each chunk as (request id, start, end)."""
    output = scheduler.schedule()
    scheduler.update_from_output(output, {chunk.request_id: [SAMPLED] for chunk in output.scheduled})
    return [(chunk.request_id, chunk.start, chunk.end) for chunk in output.scheduled]


def fetch_embeddings(scheduler):
    spans_to_fetch = scheduler.schedule().spans_to_fetch
    for request_id, spans in spans_to_fetch.items():
        for span in spans:
            scheduler.on_embeddings(request_id, span)
    return spans_to_fetch


def num_free_blocks(scheduler):
    return scheduler.kv_cache_manager.block_pool.num_free_blocks
