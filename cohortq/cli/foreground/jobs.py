"""Submitting jobs and following them to their end."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from ...events.transport.connection import Link
from ...projections.views.records import WorkloadRecord
from ...projections.views.used import request_advice
from ..jobspec.spec import JobSpec
from ..render.following import WaitTeller, exit_code, label, say_jobs
from ..render.progress import show_progress
from ..render.terminal import notice, on_stop_signals, say
from ..requests import ask
from .relay import Relay

_ADVICE_LINES = 6


def run_in_foreground(link: Link, submission: JobSpec, *, as_json: bool = False) -> int:
    """Submit, pass on a single job's output or show the progress of many, and return the exit code.

    Ctrl-C cancels. A job that was submitted with `own_streams.stream_fields` gets our stdin too.
    """
    ids: list[str] = []
    relay = Relay(link, sys.stderr if as_json else sys.stdout)
    try:
        with _signals_put_off():
            ids, notices = submission.send(link)
        if submission.jobs[0].keys() & {"stdin", "terminal"} and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, _stop)
        waits = WaitTeller(link, notices)
        if submission.from_file or submission.jobs[0].keys() & {"array", "each"}:
            records = show_progress(link, ids, waits, notice if as_json else say)
        else:
            records = [relay.follow(ids[0], waits)]
    except _Stopped as stopped:
        on_stop_signals(signal.SIG_DFL)
        with suppress(OSError):  # The terminal, which would show the notice, may be what has gone.
            _cancel(link, ids)
        relay.finish()
        return 128 + stopped.number
    finally:
        relay.detach()
    _advise(records)
    if as_json:
        say_jobs(records)
    return next(filter(None, map(exit_code, records)), relay.own_exit_code)


def _advise(records: Sequence[WorkloadRecord]) -> None:
    """Say which requests were far off what the jobs used."""
    lines = (f"cohortq: {label(record)} {advice}" for record in records for advice in request_advice(record))
    for line in islice(lines, _ADVICE_LINES):
        notice(line)


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _stop(number: int, _: object = None) -> None:
    raise _Stopped(number)


@contextmanager
def _signals_put_off() -> Iterator[None]:
    """Delay a first Ctrl-C until the block ends, as a job can't be cancelled before its id is known."""
    received = []

    def put_off(number: int, _: object) -> None:
        received.append(number)
        on_stop_signals(signal.SIG_DFL)

    on_stop_signals(put_off)
    yield
    on_stop_signals(_stop)
    if received:
        _stop(received[0])


def _cancel(link: Link, ids: Sequence[str]) -> None:
    # Last first, so that none fails for a dependency that was cancelled before it.
    requests = [{"type": "workload.cancelled", "workload": workload_id} for workload_id in reversed(ids)]
    if [receipt for receipt in ask(link, requests) if not receipt.keys() & {"error", "notices"}]:
        notice(f"Cancelled job {ids[0]}." if len(ids) == 1 else "Cancelled the jobs that had not ended.")
