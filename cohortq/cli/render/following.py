"""Following many jobs at once, and saying how they fare."""

import threading
import time
from collections.abc import Iterator, Sequence

from ...events.transport.connection import Link
from ...projections.views.records import FINISHED, RunRecord, WorkloadRecord
from ...projections.views.text import described, indexes_text
from ...workers.access.output import Attempt
from ...workers.access.views import Views
from .expected_start import tell_expected_start
from .terminal import job_label, notice, say_json

_PAUSE_S = 0.05


def follow_all(views: Views, ids: Sequence[str], timeout_s: float | None = None) -> Iterator[list[WorkloadRecord]]:
    """The jobs' records whenever the cluster changes and every few seconds, until all have ended or the time is up."""
    latest: dict[str, WorkloadRecord] = {}
    unfinished = list(ids)

    def read() -> tuple[float, list[WorkloadRecord]]:
        return time.monotonic(), views.records(unfinished)

    views.catch_up()
    for began, records in views.watch(read, timeout_s):
        read_s = time.monotonic() - began
        latest |= {record["id"]: record for record in records}
        found = {record["id"] for record in records}
        # A record is missing while the views are rebuilt, and for good if a failover lost its job.
        latest |= {workload_id: views.workload(workload_id) for workload_id in unfinished if workload_id not in found}
        yield list(latest.values())
        unfinished = [workload_id for workload_id in unfinished if latest[workload_id]["state"] not in FINISHED]
        if not unfinished:
            return
        time.sleep(_PAUSE_S + 10 * read_s)  # Watching must not take the machine from the work that it watches.


def attempt_of(record: WorkloadRecord, run: RunRecord) -> Attempt:
    return Attempt(record["id"], run["index"], run["attempt"], run.get("rank", 0))


def label(record: WorkloadRecord) -> str:
    return job_label(record["id"], record["name"], record.get("index"))


def fate(record: WorkloadRecord) -> str:
    """One line on how a job ended, or what it does now."""
    state = record["state"]
    if state == "pending" and "waits" in record:
        return f"{label(record)} waits: {record['waits']['text']}"
    if state not in FINISHED:
        return f"{label(record)} is still {state}."
    ended = f"{label(record)} {'was cancelled' if state == 'cancelled' else state}"
    why = f": {record['reason'].rstrip('.')}" if record["reason"] and state != "succeeded" else ""
    return f"{ended}{why}.{_failed_tasks(record)}"


class WaitTeller:
    """Prints why a job waits whenever the reason changes, unless a notice at submission has said it already.

    If the wait lasts, it also prints when the job is expected to start.
    """

    def __init__(self, link: Link, notices: Sequence[str]) -> None:
        self._link, self._notices = link, notices
        self._start_teller: threading.Thread | None = None
        self._reason: str | None = None

    def tell(self, record: WorkloadRecord) -> None:
        wait = record["waits"]
        if wait["reason"] not in (None, self._reason):
            self._reason = wait["reason"]
            if not any(text.endswith(wait["text"]) for text in self._notices):
                notice(fate(record))
            if not (self._start_teller and self._start_teller.is_alive()):
                self._start_teller = tell_expected_start(self._link, record["id"])

    def start_over(self) -> None:
        self._notices, self._reason = (), None


def _failed_tasks(record: WorkloadRecord) -> str:
    if not (indexes := indexes_text(record.get("failed_indexes", []))):
        return ""
    tasks = record["tasks"]
    return f" Failed tasks ({tasks['failed']:,} of {tasks['total']:,}): {indexes:.200}{'…' * (len(indexes) > 200)}"


def say_jobs(records: Sequence[WorkloadRecord]) -> None:
    """The --json of any command that acts on jobs."""
    say_json({"jobs": list(map(described, records))})


def exit_code(record: WorkloadRecord) -> int:
    """Never 0 for a job that didn't succeed, even if its process exited 0 when told to stop."""
    return 0 if record["state"] == "succeeded" else record["exit_code"] or 1
