"""What the charts show, gathered while the log is folded: who held which node, and each queue's use over time."""

from collections import deque
from collections.abc import Container
from typing import Any, NamedTuple, TypedDict

from ...events.ids import GrantId
from ...events.log import Event
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Grant
from ...projections.views.cluster import queue_record
from ...projections.views.loans import with_loans

BARS_KEPT = 2000
SAMPLES_KEPT = 600


class Bar(TypedDict):
    """A bar of the timeline: the time for which one bundle held part of a node."""

    job: str
    label: str
    queue: str
    node: str
    start: float
    end: float | None
    fate: str | None  # `failed`, or why it was stopped. None if all went well.


class Timeline:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._closed: deque[Bar] = deque(maxlen=BARS_KEPT)
        self._open: dict[int, dict[int, Bar]] = {}  # By grant and bundle.
        for grant in cluster.grants.values():
            self._follow(grant, grant.admitted_at)

    def note(self, event: Event) -> None:
        """Open, close or mark the bars that an event is about. Call it after the event is folded."""
        fields: Any = event
        kind = event["type"]
        grant_id = GrantId(event["seq"]) if kind == "workload.admitted" else fields.get("grant")
        if grant_id is None:
            return
        grant, bars = self._cluster.grants.get(grant_id), self._open.get(grant_id, {})
        failed = kind == "task.finished" and (fields["exit_code"] != 0 or "ending" in fields)
        if fate := grant.stopped if grant and grant.stopped else "failed" if failed else None:
            for bar in bars.values():
                bar["fate"] = bar["fate"] or fate
        for number in [number for number in bars if not (grant and grant.placements[number])]:
            self._closed.append({**bars.pop(number), "end": event["time"]})
        if not grant:
            self._open.pop(grant_id, None)
        elif "spots" in fields:
            self._follow(grant, event["time"])

    def _follow(self, grant: Grant, start: float) -> None:
        workload = self._cluster.workloads.get(grant.workload)
        label, queue = workload.label if workload else f"job {grant.workload}", grant.shape.requirements["queue"]
        bars = self._open.setdefault(grant.id, {})
        for number, placement in enumerate(grant.placements):
            if placement and number not in bars:
                bars[number] = Bar(
                    job=grant.workload,
                    label=label,
                    queue=queue,
                    node=placement.node.name,
                    start=start,
                    end=None,
                    fate=None,
                )

    def bars(self) -> list[Bar]:
        """The latest bars that ended, and the latest that go on, up to `BARS_KEPT` of each."""
        going_on = [bar for bars in self._open.values() for bar in bars.values()]
        return [*self._closed, *going_on[-BARS_KEPT:]]


class _Sample(NamedTuple):
    time: float
    amounts: dict[tuple[str, str, str], tuple[float, float, float, float | None]]  # By queue, flavor and resource.


class Usage:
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
