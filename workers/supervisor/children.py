"""The supervisor's child processes. They restart when they crash, and end when it does, however it ends."""

import logging
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any

logger = logging.getLogger(__name__)

_STOP_PATIENCE_S = 20.0
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 5.0


def start_watchdog() -> subprocess.Popen[bytes]:
    """Start the leader of the children's process group, which kills the group when we end, even by SIGKILL.

    The group also keeps a terminal's Ctrl-C from the children, so that they can be stopped in order. Jobs are not in
    it, as each runs under a guard that has a session of its own.
    """
    command = ["/bin/sh", "-c", "read _; kill -s KILL 0"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)


class SupervisedProcess:
    """A child that is started at once, and again after each crash."""

    def __init__(self, name: str, command: list[str], **options: Any) -> None:
        self.name = name
        self.restart_at: float | None = None
        self._command, self._options = command, options
        self._delay_s = _FIRST_DELAY_S
        self._start()

    def _start(self) -> None:
        self.process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, **self._options)
        self._started_at, self.restart_at = time.monotonic(), None

    def keep_running(self) -> None:
        """Start the process again if it has ended. One that crashes again and again waits longer each time."""
        now = time.monotonic()
        if self.restart_at is None and (code := self.process.poll()) is not None:
            was_steady = now - self._started_at > 2 * _LONGEST_DELAY_S
            self._delay_s = _FIRST_DELAY_S if was_steady else min(2 * self._delay_s, _LONGEST_DELAY_S)
            self.restart_at = now + self._delay_s
            logger.warning("The %s ended with status %d. It starts again in %g s.", self.name, code, self._delay_s)
        if self.restart_at is not None and now >= self.restart_at:
            self._start()

    def send(self, *signals: int) -> None:
        """Send it these signals, and wake it in case it is paused."""
        for number in (*signals, signal.SIGCONT):
            self.process.send_signal(number)

    def stop(self, stop_signal: int = signal.SIGTERM) -> None:
        """Ask it to end, and kill it if it takes too long."""
        self.send(stop_signal)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_PATIENCE_S)
        self.process.kill()
        self.process.wait()
