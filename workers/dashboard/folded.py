"""What is kept in memory of one moment. It is made by folding the history that leads up to that."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import merge
from itertools import islice

from ...events.codec import position_of
from ...events.log import Event
from ...projections.fold import apply
from ...projections.snapshot import Snapshot
from ...projections.state.names import resolve_name
from ...projections.views.projection import Projection
from ...projections.views.records import NodeRecord, QueueRecord, WorkloadRecord, WorkloadState
from ...services.explain.explain import summary
from ..access.history import History
from ..access.history.history import collector_paused
from .charts import QuotaSamples, Timeline


class Folded:
    """The cluster's state, and the charts of the time since the snapshot `start`."""

    def __init__(self, history: History, start: Snapshot) -> None:
        self.cluster, self.at = start
        self.start_seq, self.start_time = self.at.seq, self.cluster.now
        self.pass_seq = self.at.seq  # Where the last pass that was folded began.
        self.timeline, self.quota_samples = Timeline(self.cluster), QuotaSamples(self.cluster)
        self._history = history

    def fold(self, events: Iterable[Event]) -> None:
        """Fold more events. They must end with a whole pass."""
        event, cluster = None, self.cluster
        with collector_paused():
            for event in events:
                if event["time"] != cluster.now:
                    self.quota_samples.note(event)
                try:
                    self._apply(event)
                    self.timeline.note(event)
                except Exception as error:
                    raise self._history.misfit(event, error) from error
        if event:
            self.at, self.pass_seq = position_of(event), event["pass"]

    def _apply(self, event: Event) -> None:
        apply(self.cluster, event)


class FoldedViews(Folded):
    """Also has the reading methods of `Views`. It lacks the jobs that had finished before the snapshot."""

    def __init__(self, history: History, start: Snapshot) -> None:
        super().__init__(history, start)
        self._projection = Projection(self.cluster)
        self._indexed_seq: int | None = None
        self._records: dict[str, WorkloadRecord] = {}
        self._ids: dict[tuple[WorkloadState, str, str | None], list[str]] = {}  # By state, queue and user.

    def _apply(self, event: Event) -> None:
        self._projection.apply(event)

    def by_id(self) -> dict[str, WorkloadRecord]:
        """All records. They are made, and indexed, only when they are first asked for after a fold."""
        if self._indexed_seq != self.at.seq:
            with collector_paused():
                self._records = {record["id"]: record for record in self._projection.workloads(summary)}
                self._ids, self._indexed_seq = defaultdict(list), self.at.seq
                for record in reversed(self._records.values()):
                    self._ids[record["state"], record["queue"], record["user"]].append(record["id"])
        return self._records

    def find(self, job: str) -> WorkloadRecord | None:
        return self.by_id().get(job) or self.by_id().get(resolve_name(job, None, self._projection.names.get) or "")

    def ids(
        self,
        states: Sequence[WorkloadState],
        queues: Sequence[str] = (),
        user: str | None = None,
        limit: int | None = None,
    ) -> tuple[list[str], int]:
        self.by_id()
        found = [
            ids
            for (state, queue, its_user), ids in self._ids.items()
            if state in states and (not queues or queue in queues) and user in (None, its_user)
        ]
        return list(islice(merge(*found, key=int, reverse=True), limit)), sum(map(len, found))

    def records(self, ids: Sequence[str]) -> list[WorkloadRecord]:
        return list(filter(None, map(self.by_id().get, ids)))

    def nodes(self) -> list[NodeRecord]:
        return self._projection.nodes()

    def queues(self) -> list[QueueRecord]:
        return self._projection.queues()

    def totals(self) -> dict[str, int]:
        return self._projection.totals()
