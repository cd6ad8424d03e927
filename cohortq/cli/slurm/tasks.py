"""Running a step's tasks: their input, output and signals pass through `srun`.

A task on this node is a child of `srun`, so like the job itself it outlasts its node's worker and an outage of Redis.
"""

import os
import queue
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple, Protocol

from ...events.errors import CohortqError
from ...slurm.command_line import SlurmOptions
from ...slurm.notation import parse_time_limit
from ...slurm.steps import StepTask
from ...workers.guard.descriptors import in_background
from ..render.terminal import notice
from .streams import Streams

_PASSED_ON = "HUP INT QUIT TERM USR1 USR2 ALRM CONT URG XCPU WINCH"
_KILL_AFTER_S = 10.0  # From the SIGTERM with which srun ends its own tasks.
_NOT_FOUND = 2  # Slurm's exit code for a missing program.


class TaskLaunch(NamedTuple):
    task: StepTask
    command: list[str]
    environment: dict[str, str]
    stdout: int
    stderr: int


class RunningTask(Protocol):
    def wait(self) -> int:
        """Its exit code, which is 128 + N after signal N."""

    def send_signal(self, number: int) -> None:
        """Signal all of its processes, if it still has any."""


class _LocalTask:
    def __init__(self, launch: TaskLaunch, directory: str | None, streams: Sequence[int]) -> None:
        stdin, stdout, stderr = streams
        self._process = subprocess.Popen(
            launch.command,
            env=launch.environment,
            cwd=directory,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,  # Or a Ctrl-C would reach it twice.
        )

    def wait(self) -> int:
        code = self._process.wait()
        with suppress(ProcessLookupError, PermissionError):  # As in Slurm, what a task has started ends with it.
            os.killpg(self._process.pid, signal.SIGKILL)
        return code if code >= 0 else 128 - code

    def send_signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)


def run_tasks(launches: Sequence[TaskLaunch], options: SlurmOptions) -> int:
    """Run the tasks to their end, and return the highest exit code."""
    running: list[RunningTask] = []
    exits: queue.Queue[tuple[StepTask, int]] = queue.Queue()  # Python 3.11's SimpleQueue can miss a short timeout.
    streams = Streams(options, len(launches))

    def signal_all(number: int, _: object = None) -> None:
        for task in running:
            task.send_signal(number)

    def report_exit(task: StepTask, started: RunningTask) -> None:
        exits.put((task, started.wait()))

    early: list[int] = []  # Signals that come while tasks are still being started.
    _on_signals(lambda number, _: early.append(number))
    try:
        for launch in launches:
            with streams.of(launch.task.number, launch.stdout, launch.stderr) as descriptors:
                running.append(task := _start(launch, options.get("chdir"), descriptors))
            in_background(report_exit, launch.task, task)
    except (OSError, CohortqError) as error:
        signal_all(signal.SIGKILL)
        if isinstance(error, CohortqError):
            raise
        notice(f"srun: error: execve(): {error.filename}: {error.strerror}")
        return _NOT_FOUND
    _on_signals(signal_all)
    for number in early:
        signal_all(number)
    streams.pass_on_input()
    highest = _await_exits(len(launches), exits, signal_all, options)
    streams.finish()
    return highest


def _on_signals(handler: Callable[[int, object], None]) -> None:
    for name in _PASSED_ON.split():
        signal.signal(signal.Signals[f"SIG{name}"], handler)
    with suppress(OSError):  # By this name, the job's guard finds us when it has a signal for the tasks.
        Path("/proc/self/comm").write_text("srun")


def _start(launch: TaskLaunch, directory: str | None, streams: Sequence[int]) -> RunningTask:
    if launch.task.node == os.environ.get("COHORTQ_NODE"):
        return _LocalTask(launch, directory, streams)
    from .remote_tasks import RemoteTask

    return RemoteTask(launch.task, launch.command, launch.environment, directory, streams)


def _await_exits(
    count: int,
    exits: queue.Queue[tuple[StepTask, int]],
    signal_all: Callable[[int], None],
    options: SlurmOptions,
) -> int:
    """Wait for the tasks, and end them as --time, --wait and --kill-on-bad-exit say. Returns the highest exit code."""
    end_at = time.monotonic() + (parse_time_limit(options.get("time", "0")) or inf)
    ending_signal, codes = signal.SIGTERM, list[int]()
    while len(codes) < count:
        try:
            task, code = exits.get(timeout=None if end_at == inf else max(0, end_at - time.monotonic()))
        except queue.Empty:
            if ending_signal == signal.SIGTERM:
                notice("srun: Terminating the step's tasks.")
            signal_all(ending_signal)
            ending_signal, end_at = signal.SIGKILL, time.monotonic() + _KILL_AFTER_S
            continue
        codes.append(code)
        if code:
            notice(f"srun: error: {task.node}: task {task.number}: Exited with exit code {code}")
        if ending_signal == signal.SIGTERM:
            fails_all = code and options.get("kill-on-bad-exit", "0") != "0"
            end_at = min(end_at, time.monotonic() + (0 if fails_all else int(options.get("wait", 0)) or inf))
    return max(codes)
