"""Progress and a summary, for arrays and files of jobs."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...events.values.durations import format_duration
from ...projections.views.records import FINISHED, WorkloadRecord
from ...workers.access.output import Attempt, NodeAway, OutputReader
from ...workers.access.stages import StageToRerun, failed_tasks, stages_failed_by
from ...workers.access.views import Views
from .following import WaitTeller, attempt_of, fate, follow_all
from .terminal import notice

_PLAIN_EVERY_S = 5.0
_STUCK_S = 2.0  # Once nothing has run for this long, the reason for the wait is printed.
_FAILURES_SHOWN = 10
_TAIL_BYTES = 2000
_TAIL_LINES = 5

Show = Callable[[int, int, str], None]  # How many are done, of how many, and the same in words.


def show_progress(
    link: Link, ids: Sequence[str], waits: WaitTeller, say: Callable[[str], None]
) -> list[WorkloadRecord]:
    """Follow jobs to their end, `say` how they went, and return their records."""
    began = ran_at = time.monotonic()
    with _bar() if sys.stderr.isatty() else _plain_lines() as show:
        for records in follow_all(Views(link), ids):
            tasks = _count_tasks(records)
            show(_done(tasks), tasks["total"], _progress(tasks, time.monotonic() - began))
            if any(record["state"] == "running" for record in records):
                ran_at = time.monotonic()
            stuck = next((record for record in records if "waits" in record), None)
            if stuck and time.monotonic() - ran_at > _STUCK_S:
                waits.tell(stuck)
    _summarise(link, records, time.monotonic() - began, say)
    return records


def _count_tasks(records: Sequence[WorkloadRecord]) -> Counter[str]:
    tasks: Counter[str] = Counter()
    for record in records:
        tasks.update(record.get("tasks") or {"total": 1, record["state"]: 1})
    return tasks


def _done(tasks: Counter[str]) -> int:
    return sum(tasks[state] for state in FINISHED)


def _progress(tasks: Counter[str], elapsed_s: float) -> str:
    done, total = _done(tasks), tasks["total"]
    parts = [f"{done:,}/{total:,} done", *_counted(tasks, "running", "failed")]
    if done:
        rate = done / elapsed_s
        parts.append(f"{rate:,.1f}/s" if rate >= 0.1 else f"{rate * 3600:.3g}/h")
        parts.append(f"{format_duration(round((total - done) / rate))} left")
    return ", ".join(parts)


def _counted(tasks: Counter[str], *states: str) -> list[str]:
    return [f"{tasks[state]:,} {state}" for state in states if tasks[state]]


@contextmanager
def _bar() -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    with Progress(BarColumn(24), "{task.description}", console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task("")
        yield lambda done, total, text: bar.update(task, completed=done, total=total, description=text)


@contextmanager
def _plain_lines() -> Iterator[Show]:
    due_at = 0.0

    def show(done: int, total: int, text: str) -> None:
        nonlocal due_at
        if done == total or time.monotonic() >= due_at:
            notice(text)
            due_at = time.monotonic() + _PLAIN_EVERY_S

    yield show


def _summarise(link: Link, records: Sequence[WorkloadRecord], elapsed_s: float, say: Callable[[str], None]) -> None:
    tasks = _count_tasks(records)
    total = f"{tasks['total']:,} task{'s' * (tasks['total'] != 1)}"
    say(f"{total} in {format_duration(elapsed_s)}: {', '.join(_counted(tasks, *FINISHED))}.")
    unsuccessful = [record for record in records if record["state"] != "succeeded"]
    for record in unsuccessful[:_FAILURES_SHOWN]:
        say(fate(record))
        for line in _stderr_tail(link, record):
            say(f"  | {line}")
        if record["attempts"] and stages_failed_by(StageToRerun(record, failed_tasks(record)), unsuccessful):
            flags = "--failed --downstream" if "tasks" in record else "--downstream"
            say(f"  To run it again with the jobs that failed because of it: cohortq rerun {flags} {record['id']}")
        elif record.get("failed_indexes") and record["attempts"]:
            say(f"  To run only these again: cohortq rerun --failed {record['id']}")
    if len(unsuccessful) > _FAILURES_SHOWN:
        say(f"For the other {len(unsuccessful) - _FAILURES_SHOWN:,}, see `cohortq list --all`.")
    notice(f"For the output: cohortq logs {records[0]['id'] if len(records) == 1 else 'JOB'}")


def _stderr_tail(link: Link, record: WorkloadRecord) -> list[str]:
    """The end of the stderr of an attempt that failed."""
    tail = bytearray()

    def keep(chunk: bytes) -> None:
        tail[:] = (tail + chunk)[-_TAIL_BYTES:]

    owner = record["submission"].get("owner")
    with suppress(NodeAway, Refused), OutputReader(link, patience_s=0, owner=owner) as reader:
        for node, attempt in _failed_attempts(record):
            reader.copy(node, attempt, lambda _: None, keep)
            if tail:
                break
    return tail.decode(errors="replace").splitlines()[-_TAIL_LINES:]


def _failed_attempts(record: WorkloadRecord) -> list[tuple[str, Attempt]]:
    """The failed attempts whose stderr may be shown, each with its node.

    A record keeps only its latest runs. If none of those failed, the first failed task is looked for on every node.
    """
    runs = [run for run in reversed(record["ended_runs"]) if run.get("exit_code")]
    found = [(run["node"], attempt_of(record, run)) for run in runs if run["node"]]
    if not found and (spans := record.get("failed_indexes")):
        found = [(node, Attempt(record["id"], spans[0][0], 1, 0)) for node in record["ran_on"]]
    return found[:_FAILURES_SHOWN]
