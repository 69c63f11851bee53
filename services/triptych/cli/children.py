"""The processes that `triptych serve` starts."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

from triptych.cli import lifeline
from triptych.cli.flags import VARIABLE_PREFIX, to_arguments, to_variables
from triptych.core.errors import StartupError
from triptych.core.settings import TOKENIZER, Settings

_STOP_SECONDS = 5


class Child:
    def __init__(self, service: str, settings: Settings, name: str, folder: str) -> None:
        self.service, self.name = service, name
        self._lifeline, theirs = socket.socketpair()
        model = [settings.model] if settings.model else []
        # The launcher has read the variables already, and says all but the secrets in flags.
        environment = {key: value for key, value in os.environ.items() if not key.startswith(VARIABLE_PREFIX)}
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps the working directory's files from being imported.
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "triptych.cli",
                    service,
                    *model,
                    *to_arguments(settings, service),
                ],
                env=environment
                | to_variables(settings, service)
                | {lifeline.VARIABLE: f"{theirs.fileno()}:{folder}"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C goes to the launcher alone, which stops the children.
                process_group=0,
            )

    def require_alive(self) -> None:
        status = self.process.poll()
        if status is None:
            return
        with contextlib.suppress(BlockingIOError):
            if last_words := self._lifeline.recv(1 << 16, socket.MSG_DONTWAIT):
                raise StartupError(last_words.decode(errors="replace"))
        if status == -signal.SIGKILL:
            raise StartupError(f"{self.name} was killed, perhaps for lack of memory")
        raise StartupError(f"{self.name} exited with the status {status}")


def stop_all(children: list[Child]) -> None:
    # Tokenizers first: they end their streams in good order, and do not report the others' going as a fault.
    _stop([child for child in children if child.service == TOKENIZER])
    _stop(children)


def _stop(children: list[Child]) -> None:
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for child in children:
        try:
            child.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.process.kill()
            child.process.wait()
