"""Runs a step's chunks through the model as one packed batch, and produces the outputs that they want."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from triptych.core.errors import InternalError, RequestError, invalid
from triptych.core.prompt import Prompt
from triptych.core.sampling import Logprobs, check_token_ids
from triptych.decoder.execution.embeddings import MediaEmbeddings
from triptych.decoder.execution.forward_runner import CapturedForward, ForwardRunner
from triptych.decoder.execution.gpu_sampler import sample_on_gpu
from triptych.decoder.execution.logits_processors import SamplingContext
from triptych.decoder.execution.prompt_outputs import PromptOutputCollector, make_collector
from triptych.decoder.execution.sampler import SampledToken, SamplingState, sample_on_cpu
from triptych.decoder.execution.spans import check_spans, mrope_positions
from triptych.decoder.execution.worker_group import WorkerGroup
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.output import ScheduledRequest
from triptych.decoder.scheduling.request import EngineRequest, OutputKind
from triptych.decoder.scheduling.saved_states import BlockCopy
from triptych.kernels.raw import is_finite
from triptych.kernels.transfer import to_device
from triptych.models.layers.language_model import LanguageModel

if TYPE_CHECKING:
    from triptych.decoder.execution.grammar import Grammar

logger = logging.getLogger(__name__)


@dataclass
class ModelRunnerOutput:
    """A step's results, by request id."""

    sampled_token_ids: dict[int, list[int]] = field(default_factory=dict)
    """The draft tokens that were accepted, and one token more."""
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    errors: dict[int, RequestError] = field(default_factory=dict)
    """The requests that have failed. Any tokens that were sampled for them do not count."""

    def merge(self, other: "ModelRunnerOutput") -> None:
        """Adds the results of other requests."""
        self.sampled_token_ids |= other.sampled_token_ids
        self.logprobs |= other.logprobs
        self.errors |= other.errors


@dataclass
class CachedRequestState:
    """The tensors and sampling state that the model runner keeps for a request between steps."""

    prompt: Prompt
    sampling: SamplingState
    embeddings: MediaEmbeddings
    prompt_output_collector: PromptOutputCollector | None


class ModelRunner:
    """Executes steps on the first tensor-parallel rank, which alone embeds tokens and samples."""

    def __init__(
        self, model: LanguageModel, config: SchedulerConfig, workers: WorkerGroup | None = None
    ) -> None:
        self.requests: dict[int, CachedRequestState] = {}
        self._model = model
        self._workers = workers
        if workers:
            workers.broadcast(config)
        self._forward_runner = ForwardRunner(model, config)

    def add_request(self, request: EngineRequest, grammar: "Grammar | None" = None) -> None:
        """Prepares a request's state. Raises InvalidRequest for whatever would later fail inside a batch."""
        prompt = request.prompt
        params = request.sampling_params
        if not prompt.token_ids:
            raise invalid("prompt", "it has no tokens")
        check_token_ids("prompt", request.token_ids, self._model.vocab_size)
        check_spans(prompt, self._model.spec)
        collector = make_collector(self._model, request)
        if params.max_tokens or not collector:
            params.validate(self._model.vocab_size)
        if prompt.resumed_token_ids and len(prompt.resumed_token_ids) >= params.max_tokens:
            raise invalid("resumed", "the output is complete already")

        sampling = SamplingState(SamplingContext(params, prompt.token_ids, grammar))
        for token_id in prompt.resumed_token_ids:
            sampling.advance(token_id)
        embeddings = MediaEmbeddings(self._model, prompt)
        self.requests[request.request_id] = CachedRequestState(prompt, sampling, embeddings, collector)

    def remove_request(self, request_id: int) -> None:
        self.requests.pop(request_id, None)

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        """Saves and restores recurrent states on every rank."""
        for copy in copies:
            if self._workers:
                self._workers.copy_blocks(copy)
            self._forward_runner.kv_cache.copy_blocks(copy.sources, copy.destinations)

    def execute_model(self, chunks: Sequence[ScheduledRequest]) -> ModelRunnerOutput:
        """Runs one step.

        If this raises, no request has sampled. Chunks without a recurrent state may be run again.
        """
        forward = self._forward_runner.prepare(chunks)
        self._embed_inputs(chunks, forward)
        if self._workers:
            self._workers.run_step(chunks, forward)
        else:
            forward.replay()
        self._collect_prompt_outputs(chunks, forward.hidden_states)
        errors = _check_hidden_states(chunks, forward.hidden_states)
        output = self._sample(chunks, forward.logits)
        output.errors |= errors
        return output

    def _embed_inputs(self, chunks: Sequence[ScheduledRequest], forward: CapturedForward) -> None:
        """Writes the step's token and media embeddings, and its M-RoPE positions if the model has them."""
        self._model.embed_tokens(forward.token_ids, forward.positions, forward.hidden_states)
        batch_start = 0
        for chunk in chunks:
            state = self.requests[chunk.request_id]
            if state.embeddings.by_span:
                state.embeddings.merge_into(forward.hidden_states, chunk, batch_start)
            if chunk.writes_cross_cache:
                self._write_cross_attention_cache(chunk, state)
            batch_start += len(chunk.token_ids)
        if self._model.mrope:
            positions = [mrope_positions(self.requests[chunk.request_id].prompt, chunk) for chunk in chunks]
            self._model.mrope.set_positions(torch.cat(positions, dim=1))

    def _write_cross_attention_cache(self, chunk: ScheduledRequest, state: CachedRequestState) -> None:
        encoder_output = to_device(state.embeddings.by_span[0], self._model.kernels.device)
        group_inputs = self._forward_runner.input_batch.groups
        slot_mappings = {
            index: group_inputs[index].encoder_slot_mapping(chunk.block_tables[index])
            for index, group in enumerate(self._model.kv_cache_layout.groups)
            if not group.holds_decoder_tokens
        }
        kv_caches = self._forward_runner.kv_cache.layers
        self._model.write_cross_attention_cache(encoder_output, slot_mappings, kv_caches)
        if state.prompt_output_collector:
            state.prompt_output_collector.on_encoder_output(encoder_output)

    def _collect_prompt_outputs(self, chunks: Sequence[ScheduledRequest], hidden_states: Tensor) -> None:
        batch_start = 0
        for chunk in chunks:
            collector = self.requests[chunk.request_id].prompt_output_collector
            for kind, positions in chunk.outputs.items():
                if collector and kind is not OutputKind.SAMPLE:
                    first_index = batch_start + positions.start - chunk.start
                    batch_slice = slice(first_index, first_index + len(positions))
                    collector.collect(hidden_states, batch_slice, positions)
            batch_start += len(chunk.token_ids)

    def _sample(self, chunks: Sequence[ScheduledRequest], logits: Tensor) -> ModelRunnerOutput:
        """Samples each request's next token, and goes on for as long as the tokens equal its draft.

        A request has a row of logits for its last token and one for each draft token. Each row is sampled
        as it would be without a draft, so a draft changes no answer.
        """
        output = ModelRunnerOutput()
        # For each request that has a row left to sample: that row, and the draft tokens not yet verified.
        pending: dict[int, tuple[int, list[int]]] = {}
        num_rows = 0
        for chunk in chunks:
            if positions := chunk.outputs.get(OutputKind.SAMPLE):
                draft_token_ids = chunk.token_ids[positions.start + 1 - chunk.start :]
                pending[chunk.request_id] = (num_rows, draft_token_ids)
                num_rows += len(positions)

        while pending:
            results = self._sample_rows(pending, logits, can_retry=not output.sampled_token_ids)
            still_pending = {}
            for (request_id, (row, draft_token_ids)), result in zip(pending.items(), results, strict=True):
                self._record_sample(request_id, result, output)
                is_accepted = isinstance(result, SampledToken) and [result.token_id] == draft_token_ids[:1]
                if is_accepted:
                    still_pending[request_id] = (row + 1, draft_token_ids[1:])
            pending = still_pending
        return output

    def _sample_rows(
        self, pending: dict[int, tuple[int, list[int]]], logits: Tensor, can_retry: bool
    ) -> list[SampledToken | Exception]:
        """Samples one row for each pending request. Raises only if the step can still be run again."""
        states = [self.requests[request_id].sampling for request_id in pending]
        rows = [row for row, _ in pending.values()]
        sample = sample_on_cpu if logits.device.type == "cpu" else sample_on_gpu
        try:
            # Without drafts the rows are the first ones, and need no copy.
            if rows[-1] == len(rows) - 1:
                return sample(states, logits[: len(rows)])
            return sample(states, logits[to_device(torch.tensor(rows), logits.device)])
        except Exception as error:
            if can_retry:
                raise
            return [error] * len(states)

    def _record_sample(
        self, request_id: int, result: SampledToken | Exception, output: ModelRunnerOutput
    ) -> None:
        """Advances a request by its sampled token and adds that to `output`, or adds its error."""
        state = self.requests[request_id]
        state.embeddings.release()
        if isinstance(result, RequestError):
            output.errors[request_id] = result
        elif isinstance(result, Exception):
            logger.error("a request failed in the sampler", exc_info=result)
            output.errors[request_id] = InternalError(f"sampling failed on this request: {result!r}")
        else:
            state.sampling.advance(result.token_id)
            output.sampled_token_ids.setdefault(request_id, []).append(result.token_id)
            if result.logprobs:
                output.logprobs.setdefault(request_id, []).append(result.logprobs)


def _check_hidden_states(
    chunks: Sequence[ScheduledRequest], hidden_states: Tensor
) -> dict[int, RequestError]:
    """Returns an error for each request whose chunk has a NaN or an infinity in the last layer's output.

    Such a chunk must not reach the prefix cache. Attention masks a value by multiplying it with 0, so a NaN
    also spreads to the chunk's earlier tokens, whose blocks other prompts may share.
    """
    # The sampler's check of the logits covers a decode step.
    if all(len(chunk.token_ids) == 1 and OutputKind.SAMPLE in chunk.outputs for chunk in chunks):
        return {}
    if is_finite(hidden_states):
        return {}
    states_by_chunk = hidden_states.split([len(chunk.token_ids) for chunk in chunks])
    return {
        chunk.request_id: InternalError("the model's hidden states are not finite for this request")
        for chunk, states in zip(chunks, states_by_chunk, strict=True)
        if not is_finite(states)
    }
