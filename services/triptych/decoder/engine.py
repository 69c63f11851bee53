"""The decoder's state and its step: schedule, run the model, update the scheduler. One thread calls it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from torch import Tensor

from triptych.core.errors import InternalError, RequestError, invalid
from triptych.core.sampling import check_token_ids
from triptych.core.shared_cores import SharedCores
from triptych.decoder.encoder_backoff import EncoderBackoff
from triptych.decoder.execution.model_runner import ModelRunner, ModelRunnerOutput
from triptych.decoder.execution.worker_group import WorkerGroup, WorkerGroupError
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.output import ScheduledRequest, SchedulerOutput, TokenOutput
from triptych.decoder.scheduling.request import EngineRequest
from triptych.decoder.scheduling.scheduler import Scheduler
from triptych.kernels.transfer import check_device_health
from triptych.models.layers.language_model import LanguageModel

if TYPE_CHECKING:
    from triptych.decoder.execution.grammar import Grammar

logger = logging.getLogger(__name__)


@dataclass
class EngineOutputs:
    """The outputs of one or more steps, and the errors of the requests that failed in them."""

    outputs: list[TokenOutput] = field(default_factory=list)
    errors: dict[int, RequestError] = field(default_factory=dict)
    """By request id."""


class Engine:
    """Joins the scheduler and the model runner, and keeps a failure to the request that caused it."""

    def __init__(
        self,
        model: LanguageModel,
        config: SchedulerConfig,
        shared_cores: SharedCores | None = None,
        workers: WorkerGroup | None = None,
    ) -> None:
        self.scheduler = Scheduler(config)
        self.model_runner = ModelRunner(model, config, workers)
        self.kernels = model.kernels
        self.workers = workers
        self.num_computed_tokens = 0
        self._vocab_size = model.vocab_size
        self._has_recurrent_state = config.state_group_index is not None
        # By request id, the position up to which a request of a failed batch runs in passes of its own.
        self._isolated_until: dict[int, int] = {}
        self._backoff = EncoderBackoff(model.kernels, shared_cores or SharedCores(None))

    def add_request(self, request: EngineRequest, grammar: "Grammar | None" = None) -> None:
        """Queues a request with its compiled grammar. Raises InvalidRequest if it could never run."""
        self.model_runner.add_request(request, grammar)
        try:
            self.scheduler.add_request(request)
        except RequestError:
            self.model_runner.remove_request(request.request_id)
            raise

    def add_embeddings(self, request_id: int, span_index: int, embeddings: Tensor) -> None:
        """Takes the [num_embeds, media_width] embeddings of a span that the scheduler asked to fetch."""
        request = self.scheduler.requests.get(request_id)
        if not request:
            return
        is_missing = self.scheduler.embedding_manager.is_missing(request, span_index)
        if not (is_missing or request.num_streamed_tokens):
            raise invalid("span", f"the embeddings of span {span_index} were not asked for")
        self.model_runner.requests[request_id].embeddings.add(span_index, embeddings)
        if request.prompt.is_streaming:
            self.scheduler.on_streamed_embeddings(request_id, len(embeddings))
        else:
            self.scheduler.on_embeddings(request_id, span_index)

    def set_draft_tokens(self, request_id: int, token_ids: Sequence[int]) -> None:
        """Proposes a request's next tokens. Its next step verifies them, and keeps those that are right."""
        if self._has_recurrent_state:
            raise invalid("draft", "a model with recurrent layers cannot take back a rejected token")
        check_token_ids("draft", token_ids, self._vocab_size)
        self.scheduler.requests[request_id].draft_token_ids = list(token_ids)

    def abort_request(self, request_id: int) -> None:
        """Ends a request and frees what it holds. An unknown id is ignored."""
        self._isolated_until.pop(request_id, None)
        self.scheduler.remove_request(request_id)
        self.model_runner.remove_request(request_id)

    def schedule(self) -> SchedulerOutput:
        """Plans the next step."""
        return self.scheduler.schedule(self._backoff.max_prefill_tokens())

    def execute(self, step: SchedulerOutput) -> EngineOutputs:
        """Runs a planned step through the model, and records its results in the scheduler."""
        self._backoff.throttle(step)
        self.model_runner.copy_blocks(step.block_copies)
        if self._has_recurrent_state:
            step, model_output = self._execute_without_retries(step)
        else:
            model_output = self._execute_isolating_errors(step.scheduled)
        for request_id in model_output.errors:
            # What it computed in earlier steps may be the cause, and would fail whoever hits it.
            self.scheduler.kv_cache_manager.evict_computed_blocks(self.scheduler.requests[request_id])
            self.abort_request(request_id)
        outputs = self.scheduler.update_from_output(step, model_output.sampled_token_ids)
        for output in outputs:
            # Tokens that were sampled after a stop token have been dropped.
            output.logprobs = model_output.logprobs.get(output.request_id, [])[: len(output.token_ids)]
            if output.is_first:
                collector = self.model_runner.requests[output.request_id].prompt_output_collector
                output.get_prompt_output = collector.result if collector else None
            if output.finish_reason:
                self.model_runner.remove_request(output.request_id)
        self.num_computed_tokens += sum(len(chunk.token_ids) for chunk in step.scheduled)
        return EngineOutputs(outputs, model_output.errors)

    def counters(self) -> dict[str, int]:
        """The current levels and running totals that the stage's status reports."""
        scheduler = self.scheduler
        block_pool = scheduler.kv_cache_manager.block_pool
        return {
            "requests": len(scheduler.requests),
            "running_requests": len(scheduler.running),
            "blocks": block_pool.num_blocks,
            "used_blocks": block_pool.num_blocks - block_pool.num_free_blocks,
            "embedding_tokens": scheduler.embedding_manager.num_reserved_tokens,
            "preemptions": scheduler.num_preemptions,
            "computed_tokens": self.num_computed_tokens,
        }

    def _execute_isolating_errors(self, chunks: list[ScheduledRequest]) -> ModelRunnerOutput:
        """Runs a batch. If it fails, bisects it until only the request that causes the failure fails."""
        if output := self._try_batch(chunks):
            return output
        middle = len(chunks) // 2
        output = self._execute_isolating_errors(chunks[:middle])
        output.merge(self._execute_isolating_errors(chunks[middle:]))
        return output

    def _execute_without_retries(self, step: SchedulerOutput) -> tuple[SchedulerOutput, ModelRunnerOutput]:
        """Runs a step of a model with recurrent layers. Returns the part of it that ran, and the results.

        A batch that fails may have advanced its requests' states, so it cannot be bisected. Its requests are
        preempted instead. Each is recomputed in passes of its own, so the one that is the cause fails alone.
        """
        batches = [[chunk] for chunk in step.scheduled if chunk.request_id in self._isolated_until]
        if shared := [chunk for chunk in step.scheduled if chunk.request_id not in self._isolated_until]:
            batches.append(shared)
        completed = []
        output = ModelRunnerOutput()
        for batch in batches:
            if batch_output := self._try_batch(batch):
                output.merge(batch_output)
                completed += batch
                continue
            for chunk in batch:
                self._isolated_until[chunk.request_id] = chunk.end
                self.scheduler.preempt(self.scheduler.requests[chunk.request_id])
        for chunk in completed:
            if chunk.end >= self._isolated_until.get(chunk.request_id, 0):
                self._isolated_until.pop(chunk.request_id, None)
        return replace(step, scheduled=completed), output

    def _try_batch(self, chunks: list[ScheduledRequest]) -> ModelRunnerOutput | None:
        """Runs a batch. If it fails, returns the error of its only request, or None if it has several."""
        try:
            return self.model_runner.execute_model(chunks)
        except WorkerGroupError:
            raise
        except Exception as error:
            check_device_health()
            if len(chunks) > 1:
                return None
            logger.exception("a request failed in the model")
            request_error = InternalError(f"the model failed on this request: {error!r}")
            return ModelRunnerOutput(errors={chunks[0].request_id: request_error})
