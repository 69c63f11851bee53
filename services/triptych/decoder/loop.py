"""Runs the engine on a thread of its own, and passes messages between it and the event loop."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from triptych.core.errors import ReplicaLost, RequestError
from triptych.core.sampling import FinishReason, Logprobs
from triptych.core.watchdog import Watchdog
from triptych.decoder.engine import Engine, Events
from triptych.decoder.execution.group import GroupFailure
from triptych.decoder.execution.runner import Order
from triptych.decoder.outbox import Outbox
from triptych.decoder.scheduling.plan import StepPlan
from triptych.decoder.timeline import Timeline

logger = logging.getLogger(__name__)


@dataclass
class Update:
    """All that has happened to a request since its caller last looked."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    wanted_spans: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None


class Mailbox:
    """Updates merge while they wait, so a slow caller costs no more than its own tokens."""

    def __init__(self, request_id: int, timeline: Timeline) -> None:
        self.request_id, self.timeline = request_id, timeline
        self._update = Update()
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    def post(self) -> Update:
        self._news.set()
        return self._update

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._news.set()

    async def take(self) -> Update:
        await self._news.wait()
        self._news.clear()
        if self._error:
            raise self._error
        update, self._update = self._update, Update()
        return update


class EngineLoop:
    def __init__(self, engine: Engine, watchdog: Watchdog, stream_interval: float = 0) -> None:
        self._engine, self._watchdog = engine, watchdog
        self._event_loop = asyncio.get_running_loop()
        self._outbox = Outbox(
            stream_interval, lambda events: self._event_loop.call_soon_threadsafe(self._deliver, events)
        )
        self._ids = itertools.count()
        self._mailboxes: dict[int, Mailbox] = {}
        # Bounded by the server's limit on calls: each has a start, an end and the spans it was asked for.
        self._commands: queue.SimpleQueue[tuple[int, Callable[[], None]]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def open(self, order: Order) -> Mailbox:
        if not self._watchdog.healthy:
            raise ReplicaLost("the decoder's engine is not making progress")
        request_id = next(self._ids)
        self._mailboxes[request_id] = Mailbox(request_id, Timeline(len(order.prompt.token_ids)))
        self._commands.put((request_id, lambda: self._engine.add(request_id, order)))
        return self._mailboxes[request_id]

    def supply(self, mailbox: Mailbox, span: int, embeddings: Tensor) -> None:
        self._commands.put(
            (mailbox.request_id, lambda: self._engine.supply(mailbox.request_id, span, embeddings))
        )

    def close(self, mailbox: Mailbox) -> None:
        del self._mailboxes[mailbox.request_id]
        mailbox.timeline.trace()
        self._commands.put((mailbox.request_id, lambda: self._engine.abort(mailbox.request_id)))

    def _run(self) -> None:
        try:
            idle = True
            while True:
                self._obey(wait=idle)
                with self._watchdog.step():
                    idle = not self._step()
        except Exception as error:
            if not isinstance(error, GroupFailure):
                logger.exception("the engine has stopped")
            self._watchdog.die(str(error) if isinstance(error, GroupFailure) else "the engine has stopped")
            self._event_loop.call_soon_threadsafe(self._fail_all)

    def _obey(self, wait: bool) -> None:
        while wait or not self._commands.empty():
            wait = False
            request_id, command = self._commands.get()
            try:
                command()
            except RequestError as error:
                self._engine.abort(request_id)
                self._outbox.post(Events(failures={request_id: error}), time.monotonic())

    def _step(self) -> bool:
        plan = self._engine.plan()
        for request_id in plan.preempted:
            if mailbox := self._mailboxes.get(request_id):
                mailbox.timeline.preempted()
        if plan.wanted_spans:
            # Before the step runs, so that the encoder can work meanwhile.
            self._event_loop.call_soon_threadsafe(self._ask, plan.wanted_spans)
        if not plan.chunks or not plan.only_decodes:
            # The next chance to send may be far off.
            self._outbox.flush(time.monotonic())
        if plan.chunks:
            self._run_and_record(plan)
        return bool(plan.chunks or plan.preempted)

    def _run_and_record(self, plan: StepPlan) -> None:
        for chunk in plan.chunks:
            if mailbox := self._mailboxes.get(chunk.request_id):
                mailbox.timeline.scheduled()
        events, now = self._engine.run(plan), time.monotonic()
        for progress in events.progress:
            if mailbox := self._mailboxes.get(progress.request_id):
                mailbox.timeline.sampled(progress.cached_tokens, now)
        self._outbox.post(events, now)

    def _ask(self, wanted_spans: dict[int, list[int]]) -> None:
        for request_id, spans in wanted_spans.items():
            if mailbox := self._mailboxes.get(request_id):
                mailbox.post().wanted_spans += spans

    def _deliver(self, events: Events) -> None:
        for progress in events.progress:
            if mailbox := self._mailboxes.get(progress.request_id):
                update = mailbox.post()
                update.token_ids.append(progress.token)
                if progress.logprobs:
                    update.logprobs.append(progress.logprobs)
                update.cached_tokens, update.finish_reason = progress.cached_tokens, progress.finish_reason
        for request_id, error in events.failures.items():
            if mailbox := self._mailboxes.get(request_id):
                mailbox.fail(error)

    def _fail_all(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.fail(ReplicaLost("the decoder's engine has stopped"))
