"""Who held how many CPUs and GPUs for how long: a fold of the log into totals for periods of time.

Work is charged for what it was granted, used or not, from its admission until its processes have exited. A grant that
waits for stopped work to exit is charged only from then on, and work in a group is left to that group. So no CPU or GPU
is ever counted twice.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TypedDict, cast

from ...events.errors import Refused
from ...events.ids import GrantId, WorkloadId
from ...events.log import Event
from ...events.values.amounts import GPU, MILLI
from ..fold import apply
from ..state.cluster import Cluster
from ..state.task_ranges import ONE_TASK
from ..state.workloads import Grant, Workload

RowNameOf = Callable[[Workload], str | None]  # The name under which a workload is totalled, if it has one.

_MILLI_SECONDS_IN_HOUR = MILLI * 3600


class UsageRow(TypedDict):
    name: str | None  # None for the work that has no user, or lacks the label.
    jobs: int  # How many ran in the period. An array counts once, however many tasks and attempts it has.
    cpu_hours: float
    gpu_hours: float
    mean_wait_s: float | None  # Of the jobs that first started in the period, if any did.


def row_names_by(written: str) -> RowNameOf:
    """Read `user`, `queue` or `label:KEY`."""
    match written.partition(":"):
        case "user", "", "":
            return lambda workload: workload.user
        case "queue", "", "":
            return lambda workload: workload.shape.requirements["queue"]
        case "label", ":", key if key:
            return lambda workload: (workload.labels or {}).get(key)
    raise Refused(f"jobs can't be totalled by {written[:80]!r}. Write user, queue or label:KEY, such as label:project.")


def first_needed_seq(cluster: Cluster) -> int:
    """The event from which a tally must read for its totals to be exact from this state on.

    A state doesn't tell whether a waiting array has run some of its tasks, nor whose work is exiting after its end.
    """
    unsure = (each for each in cluster.workloads.values() if each.unstarted != ONE_TASK and not _has_started(each))
    ended = (int(each) for grant in cluster.grants.values() for each, _ in grant.tasks if each not in cluster.workloads)
    return min(chain((each.submitted for each in unsure), ended), default=cluster.seq + 1)


def _has_started(workload: Workload) -> bool:
    """Whether the state shows that it has. A group or gang starts with its commit, and other work with a task."""
    return bool(workload.attempt_counts) or any(
        grant.bundles_in("committed") if grant.shape.two_phase else workload.id in grant.indexes_by_workload("started")
        for grant in (workload.grants or {}).values()
    )


@dataclass(slots=True)
class _Totals:
    jobs: int = 0
    cpu_milli_s: float = 0
    gpu_milli_s: float = 0
    first_starts: int = 0
    waited_s: float = 0


@dataclass(slots=True)
class _Job:
    row_name: str | None
    has_started: bool = False
    periods: set[int] = field(default_factory=set)  # Those in which it has been counted.


@dataclass(slots=True)
class _Holding:
    """What a grant has held since it last changed, and for whom."""

    since: float
    job: _Job
    cpu_milli: int
    gpu_milli: int
    jobs: dict[WorkloadId, _Job]  # All that had tasks in it, as one may end before its turn in a lease.


class UsageTally:
    """Folds events into a cluster, and totals what was held in each period between two of `edges`, which are times.

    A period includes its start and not its end. Beside the totals, it keeps only what is unfinished.
    """

    def __init__(self, cluster: Cluster, row_name_of: RowNameOf, edges: Sequence[float]) -> None:
        self.cluster, self._row_name_of, self._edges = cluster, row_name_of, edges
        self._periods: list[defaultdict[str | None, _Totals]] = [defaultdict(_Totals) for _ in edges[1:]]
        self._holdings: dict[GrantId, _Holding] = {}
        self._jobs = {
            each.id: _Job(row_name_of(each), True) for each in cluster.workloads.values() if _has_started(each)
        }
        for grant_id in cluster.grants:
            self._review(grant_id)

    def apply(self, event: Event) -> None:
        grant = self.cluster.grants.get(cast(GrantId, event.get("grant")))
        borrowers = grant and grant.lent_cpus
        apply(self.cluster, event)
        for borrower in borrowers or ():  # It is charged itself once its lender has ended.
            self._review(borrower)
        if event["type"] == "workload.admitted":
            self._review(GrantId(event["seq"]))
        elif event["type"] == "workload.ended":
            self._jobs.pop(event["workload"], None)
        elif grant_id := event.get("grant"):
            self._review(cast(GrantId, grant_id))
            if event["type"] == "lease.extended":
                self._holdings[event["grant"]].jobs.update({each: self._job(each) for each in event["tasks"]})
            elif event["type"] == "task.started" or event["type"] == "bundle.committed":
                self._note_start(self._holdings[event["grant"]].jobs[event["workload"]], event["workload"])

    def rows(self, now: float) -> list[list[UsageRow]]:
        """Each period's totals, largest first. What still runs counts up to `now`."""
        for holding in self._holdings.values():
            self._charge(holding, now)
        return [
            sorted(
                (_row(row_name, totals) for row_name, totals in period.items()),
                key=lambda row: (-row["gpu_hours"], -row["cpu_hours"], row["name"] is None, row["name"]),
            )
            for period in self._periods
        ]

    def _job(self, workload_id: WorkloadId) -> _Job:
        if workload_id not in self._jobs:
            if (workload := self.cluster.workloads.get(workload_id)) is None:
                return _Job(None)  # It ended before the earliest state that is kept.
            self._jobs[workload_id] = _Job(self._row_name_of(workload))
        return self._jobs[workload_id]

    def _review(self, grant_id: GrantId) -> None:
        """Charge what a grant has held so far, and note what it holds from now on."""
        now, grant = self.cluster.now, self.cluster.grants.get(grant_id)
        if before := self._holdings.pop(grant_id, None):
            self._charge(before, now)
        if grant:
            jobs = before.jobs if before else {each: self._job(each) for each, _ in grant.tasks}
            cpu_milli, gpu_milli = self._held(grant, "cpu"), self._held(grant, GPU)
            self._holdings[grant_id] = _Holding(now, jobs[grant.present_workload], cpu_milli, gpu_milli, jobs)

    def _held(self, grant: Grant, resource: str) -> int:
        if "group" in grant.shape.requirements or (grant.awaiting_exit and grant.lost_bundle_at is None):
            return 0
        if grant.id in self.cluster.incomplete_groups:
            return sum(placement.bundle.get(resource, 0) for placement in grant.placements if placement)
        return grant.request.get(resource, 0)

    def _charge(self, holding: _Holding, until: float) -> None:
        edges, job, since = self._edges, holding.job, holding.since
        if until <= since or not (job.has_started or holding.cpu_milli or holding.gpu_milli):
            return
        holding.since = until
        for period in range(max(0, bisect_right(edges, since) - 1), min(bisect_left(edges, until), len(edges) - 1)):
            if (seconds := min(until, edges[period + 1]) - max(since, edges[period])) > 0:
                totals = self._periods[period][job.row_name]
                totals.cpu_milli_s += holding.cpu_milli * seconds
                totals.gpu_milli_s += holding.gpu_milli * seconds
                if job.has_started:
                    self._count(job, period)

    def _note_start(self, job: _Job, workload_id: WorkloadId) -> None:
        now, is_first, job.has_started = self.cluster.now, not job.has_started, True
        if 0 <= (period := bisect_right(self._edges, now) - 1) < len(self._periods):
            self._count(job, period)
            if is_first and (workload := self.cluster.workloads.get(workload_id)):
                totals = self._periods[period][job.row_name]
                totals.first_starts += 1
                totals.waited_s += max(0, now - workload.since)

    def _count(self, job: _Job, period: int) -> None:
        if period not in job.periods:
            job.periods.add(period)
            self._periods[period][job.row_name].jobs += 1


def _row(row_name: str | None, totals: _Totals) -> UsageRow:
    return {
        "name": row_name,
        "jobs": totals.jobs,
        "cpu_hours": round(totals.cpu_milli_s / _MILLI_SECONDS_IN_HOUR, 9),
        "gpu_hours": round(totals.gpu_milli_s / _MILLI_SECONDS_IN_HOUR, 9),
        "mean_wait_s": round(totals.waited_s / totals.first_starts, 6) if totals.first_starts else None,
    }
