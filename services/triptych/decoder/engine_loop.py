"""Runs the engine on its own thread, and passes commands and outputs between it and the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from triptych.core.errors import ReplicaLost, RequestError
from triptych.core.sampling import FinishReason, Logprobs
from triptych.core.watchdog import Watchdog
from triptych.decoder.engine import Engine, EngineOutputs
from triptych.decoder.execution.worker_group import WorkerGroupError
from triptych.decoder.metrics import RequestTimeline
from triptych.decoder.output_batcher import OutputBatcher
from triptych.decoder.scheduling.output import SchedulerOutput
from triptych.decoder.scheduling.request import EngineRequest
from triptych.internal.v1.decoder_pb2 import REQUEST_STATE_RUNNING

if TYPE_CHECKING:
    from triptych.decoder.execution.grammar import Grammar

logger = logging.getLogger(__name__)


@dataclass
class RequestOutput:
    """All that has happened to a request since its caller last read its output."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    spans_to_fetch: list[int] = field(default_factory=list)
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    get_prompt_output: Callable[[], Iterable[Any]] | None = None


class RequestOutputCollector:
    """Merges a request's outputs until its caller reads them, so a slow caller needs no queue."""

    def __init__(self, request: EngineRequest) -> None:
        self.request_id = request.request_id
        self.timeline = RequestTimeline(len(request.prompt.token_ids))
        self._output = RequestOutput()
        self._error: RequestError | None = None
        self._is_ready = asyncio.Event()

    def update(self) -> RequestOutput:
        """Returns the unread output for the engine loop to add to, and wakes the caller."""
        self._is_ready.set()
        return self._output

    def fail(self, error: RequestError) -> None:
        """Makes the caller's next `get` raise. The first error is the one that counts."""
        self._error = self._error or error
        self._is_ready.set()

    async def get(self) -> RequestOutput:
        """Waits for output, and returns all that is unread."""
        await self._is_ready.wait()
        self._is_ready.clear()
        if self._error:
            raise self._error
        output = self._output
        self._output = RequestOutput()
        return output


class EngineLoop:
    """The event loop's interface to the engine thread. Call its public methods on the event loop."""

    def __init__(self, engine: Engine, watchdog: Watchdog, stream_interval: float = 0) -> None:
        """Starts the engine thread. Tokens are sent at most every `stream_interval` seconds."""
        self._engine = engine
        self._watchdog = watchdog
        self._call_on_event_loop = asyncio.get_running_loop().call_soon_threadsafe
        self._batcher = OutputBatcher(
            stream_interval, lambda batch: self._call_on_event_loop(self._deliver, batch)
        )
        self._collectors: dict[int, RequestOutputCollector] = {}
        # Pairs of a request id and a call for the engine thread. The server's limit on requests bounds them.
        self._commands: queue.SimpleQueue[tuple[int, Callable[[], None]]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def add_request(self, request: EngineRequest, grammar: "Grammar | None" = None) -> RequestOutputCollector:
        """Hands a request to the engine. The caller must call `remove_request` however it ends."""
        if not self._watchdog.is_healthy:
            raise ReplicaLost("the decoder's engine is not making progress")
        collector = RequestOutputCollector(request)
        self._collectors[request.request_id] = collector
        self._commands.put((request.request_id, partial(self._add_request, request, grammar)))
        return collector

    def add_embeddings(self, request_id: int, span_index: int, embeddings: Tensor) -> None:
        """Hands the engine the embeddings of a span in `RequestOutput.spans_to_fetch`."""
        command = partial(self._add_embeddings, request_id, span_index, embeddings)
        self._commands.put((request_id, command))

    def remove_request(self, request_id: int) -> None:
        """Records the request's trace, and aborts it if it has not finished."""
        self._collectors.pop(request_id).timeline.record_trace()
        self._commands.put((request_id, partial(self._engine.abort_request, request_id)))

    def count_in_state(self, state: int) -> int:
        """Returns how many requests are in a `RequestState`. Any thread may call this."""
        return sum(collector.timeline.state == state for collector in list(self._collectors.values()))

    # These run on the engine thread.

    def _add_request(self, request: EngineRequest, grammar: "Grammar | None") -> None:
        self._engine.add_request(request, grammar)
        if request.prompt.spans:
            self._on_waiting(request.request_id)

    def _add_embeddings(self, request_id: int, span_index: int, embeddings: Tensor) -> None:
        self._engine.add_embeddings(request_id, span_index, embeddings)
        collector = self._collectors.get(request_id)
        # Streamed audio keeps coming while its request runs.
        if collector and collector.timeline.state != REQUEST_STATE_RUNNING:
            self._on_waiting(request_id)

    def _on_waiting(self, request_id: int) -> None:
        """Records what a request that is not running waits for, and wakes its caller to report that."""
        scheduler = self._engine.scheduler
        collector = self._collectors.get(request_id)
        request = scheduler.requests.get(request_id)
        if collector and request:
            collector.timeline.on_waiting(lacks_embeddings=scheduler.embedding_manager.is_waiting(request))
            self._call_on_event_loop(collector.update)

    def _run(self) -> None:
        try:
            has_work = False
            while True:
                self._run_commands(block=not has_work)
                with self._watchdog.step():
                    has_work = self._step()
        except Exception as error:
            if isinstance(error, WorkerGroupError):
                self._watchdog.fail(str(error))
            else:
                logger.exception("the engine has stopped")
                self._watchdog.fail("the engine has stopped")
            self._call_on_event_loop(self._fail_all)

    def _run_commands(self, block: bool) -> None:
        """Runs the queued commands. With `block`, waits for one if there is none."""
        while block or not self._commands.empty():
            block = False
            request_id, command = self._commands.get()
            try:
                command()
            except RequestError as error:
                self._engine.abort_request(request_id)
                self._batcher.add(EngineOutputs(errors={request_id: error}), time.monotonic())

    def _step(self) -> bool:
        """Schedules and runs one step. Returns False if nothing can run until a command comes."""
        step = self._engine.schedule()
        for request_id in (*step.preempted_ids, *step.spans_to_fetch):
            self._on_waiting(request_id)
        if step.spans_to_fetch:
            # Sent before the step runs, so that the encoder can work meanwhile.
            self._call_on_event_loop(self._deliver_spans_to_fetch, step.spans_to_fetch)
        if not step.scheduled or not step.is_decode_only:
            # The next chance to send may be far off.
            self._batcher.flush(time.monotonic())
        if step.scheduled:
            self._execute(step)
        return bool(step.scheduled or step.preempted_ids)

    def _execute(self, step: SchedulerOutput) -> None:
        for chunk in step.scheduled:
            collector = self._collectors.get(chunk.request_id)
            if collector and collector.timeline.state != REQUEST_STATE_RUNNING:
                collector.timeline.on_scheduled()
                self._call_on_event_loop(collector.update)
        step_outputs = self._engine.execute(step)
        now = time.monotonic()
        for output in step_outputs.outputs:
            if collector := self._collectors.get(output.request_id):
                collector.timeline.on_output(output.num_cached_tokens, now)
        self._batcher.add(step_outputs, now)

    # These run on the event loop.

    def _deliver_spans_to_fetch(self, spans_to_fetch: dict[int, list[int]]) -> None:
        for request_id, span_indices in spans_to_fetch.items():
            if collector := self._collectors.get(request_id):
                collector.update().spans_to_fetch += span_indices

    def _deliver(self, batch: EngineOutputs) -> None:
        for output in batch.outputs:
            if collector := self._collectors.get(output.request_id):
                unread = collector.update()
                unread.token_ids += output.token_ids
                unread.logprobs += output.logprobs
                unread.num_cached_tokens = output.num_cached_tokens
                unread.finish_reason = output.finish_reason
                unread.get_prompt_output = unread.get_prompt_output or output.get_prompt_output
        for request_id, error in batch.errors.items():
            if collector := self._collectors.get(request_id):
                collector.fail(error)

    def _fail_all(self) -> None:
        for collector in self._collectors.values():
            collector.fail(ReplicaLost("the decoder's engine has stopped"))
