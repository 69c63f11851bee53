"""Starts, restarts and stops the subprocesses in which `triptych serve` runs the services."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time

from triptych.cli.flags import ENV_PREFIX, to_arguments, to_env_vars
from triptych.cli.heartbeat import HEARTBEAT, HEARTBEAT_INTERVAL_SECONDS, LAUNCHER_ENV_VAR
from triptych.core.settings import DECODER, ENCODER, GATEWAY, TOKENIZER, Settings
from triptych.core.watchdog import PauseAwareClock

logger = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 5
"""How long a process has to exit after a signal, before it is killed."""
_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30
_BACKOFF_RESET_SECONDS = 10
"""A process that served for longer than this before it died is restarted with the initial backoff."""
_DRAIN_POLL_SECONDS = 0.05
_RECEIVE_BYTES = 1 << 16


class ServiceProcess:
    """One replica of a service, run as a subprocess and restarted with backoff if it dies or hangs.

    The process starts at construction. `display_name`, such as "the gateway", is used in messages, and
    `temp_dir` is the launcher's folder, which the process removes if the launcher is killed.
    """

    def __init__(self, service: str, settings: Settings, *, display_name: str, temp_dir: str) -> None:
        self.service = service
        self.settings = settings
        self._display_name = display_name
        self._temp_dir = temp_dir
        self._backoff_seconds = _INITIAL_BACKOFF_SECONDS
        self._restart_time: float | None = None
        self._clock = PauseAwareClock()
        self._start()

    def _start(self) -> None:
        """Starts the subprocess with the same command that a Kubernetes pod would run."""
        self._socket, service_socket = socket.socketpair()
        self._error_message = b""
        self._first_heartbeat_time = 0.0
        self._last_heartbeat_time = 0.0

        # -P keeps files in the working directory from being imported.
        command = [sys.executable, "-P", "-m", "triptych.cli", self.service]
        if self.settings.model:
            command.append(self.settings.model)
        command += to_arguments(self.settings, self.service)

        # The launcher has already read the TRIPTYCH_* variables, and passes all but the secrets as flags.
        env = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        env |= to_env_vars(self.settings, self.service)
        env[LAUNCHER_ENV_VAR] = f"{service_socket.fileno()}:{self._temp_dir}"

        with service_socket:
            self.popen = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                pass_fds=[service_socket.fileno()],
                # Ctrl-C then reaches only the launcher, which stops the services in order.
                process_group=0,
            )

    @property
    def has_started(self) -> bool:
        """Whether the service has finished loading, which its first heartbeat shows."""
        return bool(self._last_heartbeat_time)

    @property
    def is_running(self) -> bool:
        return self.popen.poll() is None

    def poll(self) -> str | None:
        """Returns why the process exited, or None while it runs. Kills it if its heartbeats have stopped."""
        exit_code = self.popen.poll()
        self._read_socket()
        if exit_code is None:
            if self._is_hung():
                self._error_message = f"{self._display_name} is frozen (--step-timeout)".encode()
                self.popen.kill()
            return None
        if self._error_message:
            return self._error_message.decode(errors="replace")
        if exit_code == -signal.SIGKILL:
            return f"{self._display_name} was killed, perhaps for lack of memory"
        return f"{self._display_name} exited with the status {exit_code}"

    def restart_if_dead(self) -> None:
        """Schedules a restart if the process has exited, and carries out one that is due. Never blocks."""
        if self._restart_time is None and (exit_reason := self.poll()):
            self._schedule_restart(exit_reason)
        if self._restart_time is not None and time.monotonic() >= self._restart_time:
            self._restart_time = None
            self._socket.close()
            self._start()

    def interrupt(self) -> None:
        """Signals the process to exit now, without draining."""
        # A process that is still loading has nothing to clean up, and SIGINT would print a traceback.
        self.popen.send_signal(signal.SIGINT if self.has_started else signal.SIGTERM)

    def _schedule_restart(self, exit_reason: str) -> None:
        uptime = self._last_heartbeat_time - self._first_heartbeat_time
        if uptime > _BACKOFF_RESET_SECONDS:
            self._backoff_seconds = _INITIAL_BACKOFF_SECONDS
        logger.warning("%s; starting it again in %g s", exit_reason, self._backoff_seconds)
        self._restart_time = time.monotonic() + self._backoff_seconds
        self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _is_hung(self) -> bool:
        """Returns whether a heartbeat is overdue by more than `--step-timeout`."""
        if not self.has_started:
            return False
        silent_seconds = self._clock.now() - self._last_heartbeat_time
        return silent_seconds > self.settings.step_timeout + HEARTBEAT_INTERVAL_SECONDS

    def _read_socket(self) -> None:
        """Takes in any heartbeats and error text that the process has sent, without blocking."""
        with contextlib.suppress(OSError):
            data = self._socket.recv(_RECEIVE_BYTES, socket.MSG_DONTWAIT)
            self._error_message += data.replace(HEARTBEAT, b"")
            if HEARTBEAT in data:
                self._last_heartbeat_time = self._clock.now()
                self._first_heartbeat_time = self._first_heartbeat_time or self._last_heartbeat_time


def drain(processes: list[ServiceProcess], timeout: float) -> None:
    """Lets the requests in flight finish, for up to `timeout` seconds in all.

    The gateway drains first and then the tokenizers, which leaves the encoders and decoders idle. Until then
    those two are still restarted if they die.
    """
    deadline = time.monotonic() + timeout
    compute_stages = _filter_by_service(processes, (ENCODER, DECODER))
    for service in (GATEWAY, TOKENIZER):
        draining = _filter_by_service(processes, (service,))
        for process in draining:
            process.popen.terminate()
        while any(process.is_running for process in draining) and time.monotonic() < deadline:
            for process in compute_stages:
                process.restart_if_dead()
            time.sleep(_DRAIN_POLL_SECONDS)


def stop_all(processes: list[ServiceProcess]) -> None:
    """Stops every process, killing any that does not exit in time."""
    # Clients stop before their servers, so that they close their streams and log no lost replicas.
    for services in ((GATEWAY,), (TOKENIZER,), (ENCODER, DECODER)):
        stopping = _filter_by_service(processes, services)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for process in stopping:
            process.interrupt()
        for process in stopping:
            try:
                process.popen.wait(timeout=max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.popen.kill()
                process.popen.wait()


def _filter_by_service(processes: list[ServiceProcess], services: tuple[str, ...]) -> list[ServiceProcess]:
    return [process for process in processes if process.service in services]
