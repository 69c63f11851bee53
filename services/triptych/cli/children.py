"""The processes that `triptych serve` starts, and starts again."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time

from triptych.cli import lifeline
from triptych.cli.flags import VARIABLE_PREFIX, to_arguments, to_variables
from triptych.core.settings import DECODER, ENCODER, GATEWAY, TOKENIZER, Settings
from triptych.core.watchdog import PauseAwareClock

logger = logging.getLogger(__name__)

_STOP_SECONDS = 5
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.5, 30
_STEADY_SECONDS = 10
"""A child that has served so long is started again without further delay."""


class Child:
    def __init__(self, service: str, settings: Settings, name: str, folder: str) -> None:
        self.service, self.settings, self._name, self._folder = service, settings, name, folder
        self._delay = _FIRST_DELAY_SECONDS
        self._restart_at: float | None = None
        self._clock = PauseAwareClock()
        self._start()

    def _start(self) -> None:
        self._lifeline, theirs = socket.socketpair()
        self._last_words, self._first_beat, self._last_beat = b"", 0.0, 0.0
        model = [self.settings.model] if self.settings.model else []
        # -P keeps the working directory's files from being imported.
        command = [sys.executable, "-P", "-m", "triptych.cli", self.service, *model]
        # The launcher has read the variables already, and says all but the secrets in flags.
        environment = {key: value for key, value in os.environ.items() if not key.startswith(VARIABLE_PREFIX)}
        environment |= to_variables(self.settings, self.service)
        with theirs:
            self.process = subprocess.Popen(
                command + to_arguments(self.settings, self.service),
                env=environment | {lifeline.VARIABLE: f"{theirs.fileno()}:{self._folder}"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C goes to the launcher alone, which stops the children.
                process_group=0,
            )

    @property
    def has_started(self) -> bool:
        return bool(self._last_beat)

    def cause_of_death(self) -> str | None:
        """Also ends a child whose event loop has stopped."""
        status = self.process.poll()
        self._listen()
        if status is None:
            if (
                self._last_beat
                and self._clock.now() - self._last_beat > self.settings.step_timeout + lifeline.BEAT_SECONDS
            ):
                self._last_words = f"{self._name} is frozen (--step-timeout)".encode()
                self.process.kill()
            return None
        if self._last_words:
            return self._last_words.decode(errors="replace")
        if status == -signal.SIGKILL:
            return f"{self._name} was killed, perhaps for lack of memory"
        return f"{self._name} exited with the status {status}"

    def keep_alive(self) -> None:
        if self._restart_at is None and (cause := self.cause_of_death()):
            if self._last_beat - self._first_beat > _STEADY_SECONDS:
                self._delay = _FIRST_DELAY_SECONDS
            logger.warning("%s; starting it again in %g s", cause, self._delay)
            self._restart_at = time.monotonic() + self._delay
            self._delay = min(2 * self._delay, _LONGEST_DELAY_SECONDS)
        if self._restart_at is not None and time.monotonic() >= self._restart_at:
            self._restart_at = None
            self._lifeline.close()
            self._start()

    def interrupt(self) -> None:
        # One that is still loading has nothing to wind up, and would print a traceback.
        self.process.send_signal(signal.SIGINT if self.has_started else signal.SIGTERM)

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            heard = self._lifeline.recv(1 << 16, socket.MSG_DONTWAIT)
            self._last_words += heard.replace(lifeline.BEAT, b"")
            if lifeline.BEAT in heard:
                self._last_beat = self._clock.now()
                self._first_beat = self._first_beat or self._last_beat


def drain(children: list[Child], seconds: float) -> None:
    """Lets the requests under way finish. Encoders and decoders then have nothing left to do."""
    deadline = time.monotonic() + seconds
    for service in (GATEWAY, TOKENIZER):
        leaving = [child for child in children if child.service == service]
        for child in leaving:
            child.process.terminate()
        while any(child.process.poll() is None for child in leaving) and time.monotonic() < deadline:
            for child in children:
                if child.service in (ENCODER, DECODER):
                    child.keep_alive()
            time.sleep(0.05)


def stop_all(children: list[Child]) -> None:
    # Callers first: they end their streams in good order, and do not report the others' going as a fault.
    for services in ((GATEWAY,), (TOKENIZER,), (ENCODER, DECODER)):
        leaving, deadline = (
            [each for each in children if each.service in services],
            time.monotonic() + _STOP_SECONDS,
        )
        for child in leaving:
            child.interrupt()
        for child in leaving:
            try:
                child.process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()
