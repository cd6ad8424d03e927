"""The views of one moment, in memory, made by folding the history that leads up to it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ...events.codec import position_of
from ...events.log import Event
from ...projections.snapshot import Snapshot
from ...projections.state.names import resolve_name
from ...projections.views.projection import Projection
from ...projections.views.records import FINISHED, UNFINISHED, NodeRecord, QueueRecord, WorkloadRecord, WorkloadState
from ...services.explain.explain import summary
from ..access.history import History
from ..access.history.history import collector_paused
from .charts import Timeline, Usage


class ViewsAtMoment:
    """Has the reading methods of `Views`. It lacks the jobs that had finished before the snapshot `start`."""

    def __init__(self, history: History, start: Snapshot) -> None:
        self.cluster, self.at = start
        self.start_seq = self.at.seq
        self.pass_seq = self.at.seq  # Where the last pass that was folded began.
        self.timeline, self.usage = Timeline(self.cluster), Usage(self.cluster)
        self._history, self._projection = history, Projection(self.cluster)
        self._records: dict[str, WorkloadRecord] | None = None

    def fold(self, events: Iterable[Event]) -> None:
        """Fold more events into the views. They must end with a whole pass."""
        event = None
        with collector_paused():
            for event in events:
                self.usage.note(event)
                try:
                    self._projection.apply(event)
                except Exception as error:
                    raise self._history.misfit(event, error) from error
                self.timeline.note(event)
        if event:
            self.at, self.pass_seq, self._records = position_of(event), event["pass"], None

    def _by_id(self) -> dict[str, WorkloadRecord]:
        if self._records is None:
            self._records = {record["id"]: record for record in self._projection.workloads(summary)}
        return self._records

    def find(self, job: str) -> WorkloadRecord | None:
        return self._by_id().get(job) or self._by_id().get(resolve_name(job, None, self._projection.names.get) or "")

    def ids(self, states: Sequence[WorkloadState], *, limit: int | None) -> tuple[list[str], int]:
        ids = [workload_id for workload_id, record in reversed(self._by_id().items()) if record["state"] in states]
        return ids[:limit], len(ids)

    def records(self, ids: Sequence[str]) -> list[WorkloadRecord]:
        return [self._by_id()[workload_id] for workload_id in ids]

    def counts(self) -> dict[WorkloadState, int]:
        counted = Counter(record["state"] for record in self._by_id().values())
        return {state: counted[state] for state in (*UNFINISHED, *FINISHED)}

    def nodes(self) -> list[NodeRecord]:
        return self._projection.nodes()

    def queues(self) -> list[QueueRecord]:
        return self._projection.queues()

    def totals(self) -> dict[str, int]:
        return self._projection.totals()
