"""Running a command beside a running job."""

import os
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...projections.views.records import RunRecord, WorkloadRecord
from ...workers.access.remote_process import RemoteProcess
from ...workers.access.views import Views
from ..render.following import attempt_of, fate, label
from ..render.terminal import Unwritable, notice
from .own_streams import pass_on_resizes, raw_terminal, terminal_size

_PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
_SAY_SILENCE_AFTER_S = 4.0


def enter_job(
    link: Link,
    job: str,
    command: Sequence[str],
    *,
    rank: int = 0,
    terminal: bool = False,
    reads_stdin: bool = True,
    variables: Mapping[str, str] | None = None,
) -> int:
    """Run the command beside one rank of a job or task, with our streams and signals, and return its exit code."""
    record = Views(link).job_or_task(job)
    run = _chosen_run(record, rank)
    node, size = str(run["node"]), terminal_size() if terminal else None
    given = {"TERM": os.environ["TERM"]} if terminal and "TERM" in os.environ else {}
    with ExitStack() as stack:
        streams = 0 if reads_stdin else stack.enter_context(open(os.devnull)).fileno(), 1, 2
        if terminal and reads_stdin:
            stack.enter_context(raw_terminal())
        given |= variables or {}
        process = RemoteProcess(link, node, attempt_of(record, run), command, streams, variables=given, terminal=size)
        _pass_on_signals(process, node)
        if terminal:
            pass_on_resizes(process)
        telling = threading.Timer(_SAY_SILENCE_AFTER_S, _tell_if_silent, (process, node))
        stack.callback(telling.cancel)
        telling.start()
        code = process.wait()
    if process.write_error:
        raise Unwritable(process.write_error)
    if process.problem:
        notice(f"cohortq: {process.problem}")
    return code


def _chosen_run(record: WorkloadRecord, rank: int) -> RunRecord:
    if record["kind"] != "command":
        raise Refused(f"{label(record)} is not a command, and only a command can be entered.")
    if rank >= (ranks := len(record["submission"]["bundles"])):
        raise Refused(f"--rank: the last rank of {label(record)} is {ranks - 1}.")
    runs = [run for run in record["open_runs"].values() if run.get("rank", 0) == rank]
    if len(runs) > 1:
        example = f"{record['id']}_{runs[0]['index']}"
        raise Refused(f"{label(record)} has {len(runs):,} running tasks. Name one, such as {example}.")
    if not runs:
        why = f"Rank {rank} of {label(record)} doesn't run." if record["open_runs"] else fate(record)
        raise Refused(f"Only what runs can be entered. {why}")
    return runs[0]


def _pass_on_signals(process: RemoteProcess, node: str) -> None:
    def pass_on(number: int, _: object) -> None:
        if process.is_silent:
            process.hang_up(f"{node} doesn't answer.")
        process.send_signal(number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, lambda *_: process.hang_up())


def _tell_if_silent(process: RemoteProcess, node: str) -> None:
    if process.is_silent:
        notice(f"cohortq: {node} doesn't answer. This waits for its worker, and Ctrl-C gives up.")
