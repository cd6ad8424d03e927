"""What the charts show, gathered while the log is folded: who held which node, and each queue's use over time."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...events.ids import GrantId, WorkloadId
from ...events.log import Event, is_success
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Grant
from ...projections.views.cluster import queue_record
from ...projections.views.loans import with_loans

SAMPLES_KEPT = 600


@dataclass(slots=True)
class Bar:
    """A bar of the timeline: the time for which one bundle's work was on a node."""

    grant: GrantId
    job: WorkloadId
    label: str
    queue: str
    user: str | None
    labels: dict[str, str] | None
    node: str
    start: float
    end: float | None = None
    fate: str | None = None  # `failed`, or why it was stopped. None if all went well.
    other_jobs: list[WorkloadId] = field(default_factory=list)  # Whose short tasks ran back to back with its own.


class Timeline:
    """Opens a bar when work really starts, which is later than its admission if stopped work must exit first."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._closed: list[Bar] = []
        self._open: dict[int, dict[int, Bar]] = {}  # By grant and bundle.
        for grant in cluster.grants.values():
            if grant.shape.two_phase:
                self._begin(grant, grant.bundles_in("committed"), grant.started_at)
            elif set(grant.tasks.values()) != {"granted"}:
                self._begin(grant, [0], grant.started_at)

    def note(self, event: Event) -> None:
        """Open, mark or close the bars of the grant that an event names. Call it after the event is folded."""
        fields: Any = event
        if (grant_id := fields.get("grant")) is None:
            return
        grant, fate = self._cluster.grants.get(grant_id), None
        if event["type"] == "task.finished":
            fate = None if is_success(event) or event.get("ending") == "stopped" else "failed"
        elif grant and (event["type"] == "task.started" or event["type"] == "grant.reinstated"):
            self._begin(grant, [fields.get("rank", 0)], event["time"], event["workload"])
        elif grant and event["type"] == "bundle.committed" and grant.shape.kind == "group":
            self._begin(grant, event["bundles"], event["time"])
        if grant and grant.stopped not in (None, "finished"):
            fate = grant.stopped
        bars = self._open.get(grant_id, {})
        for number, bar in list(bars.items()):
            bar.fate = bar.fate or fate
            if not (grant and grant.placements[number]):
                bar.end = event["time"]
                self._closed.append(bars.pop(number))
        if not grant:
            self._open.pop(grant_id, None)

    def _begin(self, grant: Grant, bundles: Iterable[int], start: float, job: WorkloadId | None = None) -> None:
        job, bars = job or grant.present_workload, self._open.setdefault(grant.id, {})
        workload, queue = self._cluster.workloads.get(job), grant.shape.requirements["queue"]
        label, user, labels = (workload.label, workload.user, workload.labels) if workload else (job, None, None)
        for number in bundles if grant.placements else ():
            if bar := bars.get(number):
                if job != bar.job and bar.other_jobs[-1:] != [job]:
                    bar.other_jobs.append(job)
            elif placement := grant.placements[number]:
                bars[number] = Bar(grant.id, job, label, queue, user, labels, placement.node.name, start)

    def latest_first(self) -> Iterator[Bar]:
        """The bars that go on, and then the others by their end."""
        for bars in reversed(self._open.values()):
            yield from bars.values()
        yield from reversed(self._closed)


class _Sample(NamedTuple):
    time: float
    amounts: dict[tuple[str, str, str], tuple[float, float, float, float | None]]  # By queue, flavor and resource.


class QuotaSamples:
    """Samples each queue's use at the end of each interval of time. With too many samples, the interval doubles."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._step_s = 1 / 64
        self._samples: list[_Sample] = []

    def note(self, event: Event) -> None:
        """Take a sample if the event begins a new interval. Call it before the event is folded."""
        if self._cluster.seq and event["time"] // self._step_s > self._cluster.now // self._step_s:
            self._samples.append(self._sample())
            while len(self._samples) > SAMPLES_KEPT:
                self._step_s *= 2
                self._samples = list({sample.time // self._step_s: sample for sample in self._samples}.values())

    def _sample(self) -> _Sample:
        queues = with_loans(queue_record(queue, [], {}) for queue in self._cluster.quotas.queues.values())
        amounts = {
            (queue["name"], use["flavor"], use["resource"]): (use["used"], use["borrowed"], use["lent"], use["nominal"])
            for queue in queues
            for use in queue["quotas"]
        }
        return _Sample(self._cluster.now, amounts)

    def series(self, queues: Container[str]) -> dict[str, Any]:
        """`times`, and what these queues used, borrowed, lent and owned at each."""
        samples = [*self._samples, self._sample()]
        quotas = []
        for key in sorted({key for sample in samples for key in sample.amounts if key[0] in queues}):
            columns = zip(*(sample.amounts.get(key, (0, 0, 0, None)) for sample in samples), strict=True)
            quotas.append({"key": key, **dict(zip(("used", "borrowed", "lent", "nominal"), columns, strict=True))})
        return {"times": [sample.time for sample in samples], "quotas": quotas}
