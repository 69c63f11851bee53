"""The steps that a decoder runs at startup: a warm-up, and a profile run that measures peak memory."""

import torch

from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import KVCacheGroup, RecurrentStateGroup, cdiv
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.decoder.engine import Engine
from triptych.decoder.execution.model_runner import ModelRunner
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.kv_cache_manager import BlockTable
from triptych.decoder.scheduling.output import ScheduledRequest
from triptych.decoder.scheduling.request import EngineRequest, OutputKind
from triptych.models.layers.language_model import LanguageModel

_WARM_UP_REQUEST_ID = -1
_COSTLIEST_SAMPLING = SamplingParams(
    max_tokens=1, temperature=1, top_p=0.5, repetition_penalty=2, logprobs=20, no_speech_token_id=0
)


def _shortest_prompt(model: LanguageModel) -> Prompt:
    """Returns a prompt of one token, with the span that a model with cross-attention requires."""
    if num_encoder_tokens := model.spec.num_encoder_tokens:
        return Prompt((0,), (MediaSpan("warm-up", 0, num_encoder_tokens, SpanUse.CROSS_ATTEND),))
    return Prompt((0,))


def profile_run(runner: ModelRunner, model: LanguageModel, config: SchedulerConfig) -> None:
    """Runs the step that takes the most memory: the most tokens and requests, with the costliest sampling."""
    tokens_per_request, num_longer = divmod(config.max_step_tokens, config.max_num_seqs)
    chunks = []
    for request_id in range(config.max_num_seqs):
        runner.add_request(EngineRequest(request_id, _shortest_prompt(model), _COSTLIEST_SAMPLING))
        num_tokens = min(tokens_per_request + (request_id < num_longer), config.max_request_len - 1)
        block_tables = tuple(_profile_table(group, num_tokens, config) for group in config.kv_cache_groups)
        outputs = {OutputKind.SAMPLE: range(num_tokens - 1, num_tokens)}
        chunks.append(ScheduledRequest(request_id, 0, [0] * num_tokens, block_tables, outputs))
    runner.execute_model(chunks)
    for chunk in chunks:
        runner.remove_request(chunk.request_id)


def _profile_table(group: KVCacheGroup, num_tokens: int, config: SchedulerConfig) -> BlockTable:
    """Returns a block table that all requests of a profile run share, since nobody reads the results."""
    if isinstance(group, RecurrentStateGroup):
        # Not block 0, since a state that is read as keys need not be finite.
        return BlockTable(list(range(1, group.num_blocks + 1)))
    return BlockTable([0] * cdiv(group.max_tokens_held(num_tokens, num_tokens), config.block_size))


def warm_up(engine: Engine, model: LanguageModel) -> None:
    """Generates one token, so that a model that cannot run fails at startup."""
    prompt = _shortest_prompt(model)
    engine.add_request(EngineRequest(_WARM_UP_REQUEST_ID, prompt, SamplingParams(max_tokens=1)))
    if prompt.spans:
        # This step only asks for the embeddings.
        engine.scheduler.schedule()
        embeddings = torch.zeros(prompt.spans[0].num_embeds, model.spec.media_width)
        engine.add_embeddings(_WARM_UP_REQUEST_ID, 0, embeddings)
    errors = engine.execute(engine.scheduler.schedule()).errors
    if errors:
        raise StartupError(f"the decoder's warm-up failed: {errors[_WARM_UP_REQUEST_ID]}")
