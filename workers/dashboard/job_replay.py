"""One job's whole record, from the log. The views forget old jobs, and keep only an array's latest runs."""

import threading

from ...events.errors import Refused
from ...events.ids import WorkloadId
from ...events.log import Event, workload_of
from ...events.moments import When
from ...projections.fold import apply
from ...projections.snapshot import Snapshot
from ...projections.views.records import RunRecord, WorkloadRecord
from ...projections.views.workloads import new_record, note, refresh
from ..access.history import History
from ..access.history.history import collector_paused


class JobReplay:
    """Folds the log from before a job's submission to its end. It remembers how far it has got."""

    def __init__(self, history: History, workload_id: WorkloadId) -> None:
        self._history, self._id = history, workload_id
        self._start: Snapshot | None = None
        self._record: WorkloadRecord | None = None
        self._ended_runs: list[RunRecord] = []
        self._lock = threading.Lock()

    def until(self, when: When) -> WorkloadRecord:
        """The record at a moment, with all its runs."""
        with self._lock, collector_paused():
            if not (self._record and self._record["ended_seq"]):
                self._fold(when)
            if not (record := self._record):
                raise Refused(f"There is no job {self._id}.")
            return record | {"ended_runs": self._ended_runs.copy(), "open_runs": record["open_runs"].copy()}

    def _fold(self, when: When) -> None:
        self._start = self._start or self._history.snapshot_before(When(seq=int(self._id) - 1))
        cluster = self._start.cluster
        for event in self._history.events_until(when, cluster.seq):
            if event["type"] == "workload.submitted" and event["workload"] == self._id:
                self._record = new_record(event)
            elif self._record and (workload_of(event) == self._id or event["type"] == "grant.ended"):
                self._note(self._record, event)
            apply(cluster, event)
            if self._record and self._record["ended_seq"]:
                self._start = None  # A state can be large.
                return
        if self._record:
            refresh(self._record, cluster)

    def _note(self, record: WorkloadRecord, event: Event) -> None:
        """Note an event, and take the runs that it ended out of the record, before that would drop them."""
        assert self._start
        before = list(record["open_runs"].values())
        note(record, self._start.cluster, event)
        ended = {id(run): run for run in (*before, *record["ended_runs"]) if "ended_at" in run}
        self._ended_runs += ended.values()
        record["ended_runs"].clear()
        if event["type"] == "grant.reinstated":
            self._ended_runs = [run for run in self._ended_runs if run["grant"] != event["grant"]]
