"""The decoder's state and its step: schedule, execute, commit. One thread calls all of it."""

import logging
from dataclasses import dataclass, field, replace

from torch import Tensor

from triptych.core.errors import InternalError, RequestError, invalid
from triptych.core.shared_cores import SharedCores
from triptych.decoder.courtesy import Courtesy
from triptych.decoder.execution.group import Group, GroupFailure
from triptych.decoder.execution.runner import ModelRunner, Order, StepOutput
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.plan import Chunk, Progress, StepPlan
from triptych.decoder.scheduling.scheduler import Scheduler
from triptych.kernels.transfer import check_device_health
from triptych.models.layers.language_model import LanguageModel

logger = logging.getLogger(__name__)


@dataclass
class Events:
    """What a step has to tell the requests' callers."""

    progress: list[Progress] = field(default_factory=list)
    failures: dict[int, RequestError] = field(default_factory=dict)


class Engine:
    def __init__(
        self,
        model: LanguageModel,
        capacity: Capacity,
        cores: SharedCores | None = None,
        group: Group | None = None,
    ) -> None:
        self._courtesy = Courtesy(model.kernels, cores or SharedCores(None))
        self.scheduler = Scheduler(capacity)
        self.group, self.runner = group, ModelRunner(model, capacity, group)
        self.computed_tokens = 0

    def add(self, request_id: int, order: Order) -> None:
        self.runner.add(request_id, order)
        try:
            self.scheduler.add(request_id, order.prompt, order.sampling)
        except RequestError:
            self.runner.remove(request_id)
            raise

    def supply(self, request_id: int, span: int, embeddings: Tensor) -> None:
        if request := self.scheduler.requests.get(request_id):
            if not (request.heard or self.scheduler.media.awaits(request, span)):
                raise invalid("span", f"the embeddings of span {span} were not asked for")
            self.runner.supply(request_id, span, embeddings)
            if request.prompt.is_streaming:
                self.scheduler.extend(request_id, len(embeddings))
            else:
                self.scheduler.supply(request_id, span)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        self.runner.remove(request_id)

    def plan(self) -> StepPlan:
        return self.scheduler.schedule(self._courtesy.prefill_limit())

    def run(self, plan: StepPlan) -> Events:
        """Executes and commits a plan."""
        self._courtesy.before(plan)
        output = self._execute(plan.chunks)
        for request_id in output.failures:
            self.abort(request_id)
        progress = self.scheduler.commit(plan, output.tokens)
        if output.logprobs:
            progress = [replace(each, logprobs=output.logprobs.get(each.request_id)) for each in progress]
        for each in progress:
            if each.finish_reason:
                self.runner.remove(each.request_id)
        self.computed_tokens += sum(len(chunk.tokens) for chunk in plan.chunks)
        return Events(progress, output.failures)

    def counters(self) -> dict[str, int]:
        scheduler = self.scheduler
        return {
            "requests": len(scheduler.requests),
            "running_requests": len(scheduler.running),
            "used_blocks": scheduler.pool.size - scheduler.pool.free,
            "embedding_tokens": scheduler.media.rows_held,
            "preemptions": scheduler.preemptions,
            "computed_tokens": self.computed_tokens,
        }

    def _execute(self, chunks: list[Chunk]) -> StepOutput:
        """If a batch fails, its halves are run apart, until the failure is pinned on one request."""
        try:
            return self.runner.execute(chunks)
        except GroupFailure:
            raise
        except Exception as error:
            check_device_health()
            if len(chunks) == 1:
                logger.exception("a request failed in the model")
                failure = InternalError(f"the model failed on this request: {error!r}")
                return StepOutput(failures={chunks[0].request_id: failure})
        return self._execute(chunks[: len(chunks) // 2]) | self._execute(chunks[len(chunks) // 2 :])
