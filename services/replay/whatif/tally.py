"""How each queue fared. What happened and what would have are measured by this same code."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import ceil
from statistics import fmean
from typing import NamedTuple, TypedDict

from ....events.ids import GrantId, WorkloadId
from ....events.log import Event, WorkloadSubmitted, workload_of
from ....events.values.amounts import PODS, Amounts
from ....projections.state.cluster import Cluster
from ....projections.state.task_ranges import TaskRanges


class QueueSummary(TypedDict):
    """A task's wait is from its submission to its first start."""

    started: int
    never_started: int
    mean_wait_s: float | None
    p95_wait_s: float | None
    worst_wait_s: float | None
    preemptions: int
    utilisation: dict[str, float]  # Its share of what the nodes had, from the first submission to the last end.


class RunSummary(TypedDict):
    makespan_s: float  # From the first submission to the last end.
    queues: dict[str, QueueSummary]


class _Submission(NamedTuple):
    queue: str
    at: float
    request: Amounts
    unstarted: TaskRanges


class Tally:
    def __init__(self) -> None:
        self.admissions: dict[WorkloadId, None] = {}  # Workloads, in the order that they were first admitted.
        self._submissions: dict[str, _Submission] = {}
        self._tasks: Counter[str] = Counter()
        self._waits_s: defaultdict[str, list[float]] = defaultdict(list)
        self._preemptions: Counter[str] = Counter()
        self._holding: dict[int, tuple[_Submission, float]] = {}  # By grant, with since when.
        self._on_loan: dict[GrantId, None] = {}
        self._used: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._capacities: list[tuple[float, Amounts, Amounts]] = []  # Of nodes and of quotas, from each time on.
        self._began_at: float | None = None
        self._ended_at = 0.0

    def count(self, events: Iterable[Event], cluster: Cluster) -> None:
        """See the events of one moment, and the state after them."""
        resized = not self._capacities
        for event in events:
            resized |= event["type"].startswith(("node.", "quotas."))
            if event["type"] == "workload.submitted":
                self._submit(event, cluster)
            elif event["type"] == "lease.extended":
                self.admissions |= dict.fromkeys(event["tasks"])
            elif (workload_id := workload_of(event)) and (submission := self._submissions.get(workload_id)):
                self._note(event, submission, cluster)
        self._follow_loans(cluster)
        if resized:
            self._capacities.append((cluster.now, *_capacities(cluster)))

    def _note(self, event: Event, submission: _Submission, cluster: Cluster) -> None:
        now = event["time"]
        match event["type"]:
            case "workload.admitted":
                self.admissions[event["workload"]] = None
                if not any("bundle" in spot for spot in event["spots"]):  # Work in a group uses what the group holds.
                    self._holding[event["seq"]] = submission, now
                    if "cpu_loans" in event:
                        self._on_loan[GrantId(event["seq"])] = None
            case "grant.reinstated":
                self._holding[event["grant"]] = submission, now
            case "task.started" | "bundle.committed":
                first_starts = submission.unstarted.take(event["indexes"] if event["type"] == "task.started" else [0])
                self._waits_s[submission.queue] += [now - submission.at] * first_starts
            case "workload.preempted":
                self._preemptions[submission.queue] += 1
        if isinstance(grant := event.get("grant"), int) and grant in self._holding and grant not in cluster.grants:
            self._release(grant, now)

    def _follow_loans(self, cluster: Cluster) -> None:
        """A borrower holds only what its loans don't cover, which grows as its lenders end."""
        self._on_loan = {each: None for each in self._on_loan if each in self._holding and each in cluster.grants}
        for grant in self._on_loan:
            submission, held = self._holding[grant][0], cluster.grants[grant].placement.bundle
            if held != submission.request:
                self._release(grant, cluster.now)
                self._holding[grant] = submission._replace(request=held), cluster.now

    def _submit(self, event: WorkloadSubmitted, cluster: Cluster) -> None:
        queue = cluster.quotas.queue_behind(event["queue"])
        name = queue.name if queue else event["queue"]
        request: Counter[str] = sum(map(Counter, event["bundles"]), Counter())
        indexes = TaskRanges(range(*span) for span in reversed(event.get("array", [[0, 1, 1]])))
        self._submissions[event["workload"]] = _Submission(name, event["time"], request, indexes)
        self._tasks[name] += sum(map(len, indexes))
        if self._began_at is None:
            self._began_at = self._ended_at = event["time"]

    def _release(self, grant: int, now: float) -> None:
        submission, since = self._holding.pop(grant)
        for resource, amount in submission.request.items():
            self._used[submission.queue][resource] += amount * (now - since)
        self._ended_at = now

    def close(self, cluster: Cluster) -> None:
        for grant in list(self._holding):
            self._release(grant, cluster.now)

    def result(self) -> RunSummary:
        available = self._available()
        results: dict[str, QueueSummary] = {}
        for queue, tasks in sorted(self._tasks.items()):
            waits_s, used = sorted(self._waits_s[queue]), sorted(self._used[queue].items())
            results[queue] = {
                "started": len(waits_s),
                "never_started": tasks - len(waits_s),
                "mean_wait_s": fmean(waits_s) if waits_s else None,
                "p95_wait_s": waits_s[ceil(0.95 * len(waits_s)) - 1] if waits_s else None,
                "worst_wait_s": waits_s[-1] if waits_s else None,
                "preemptions": self._preemptions[queue],
                "utilisation": {name: amount / available[name] for name, amount in used if available[name]},
            }
        return {"makespan_s": self._ended_at - (self._began_at or 0.0), "queues": results}

    def _available(self) -> defaultdict[str, float]:
        """How much of each resource there was, times for how long. For one that no node has, the quotas count."""
        available: defaultdict[str, float] = defaultdict(float)
        real = {resource for _, on_nodes, _ in self._capacities for resource in +Counter(on_nodes)}
        until = self._ended_at
        for since, on_nodes, in_quotas in reversed(self._capacities):
            since = min(until, max(since, self._began_at or 0.0))
            for resource in on_nodes | in_quotas:
                amount = (on_nodes if resource in real else in_quotas).get(resource, 0)
                available[resource] += amount * (until - since)
            until = since
        return available


def _capacities(cluster: Cluster) -> tuple[Amounts, Amounts]:
    on_nodes: Counter[str] = Counter()
    in_quotas: Counter[str] = Counter()
    for node in cluster.nodes.by_incarnation.values():
        on_nodes.update(node.capacity)
    for tree in cluster.quotas.trees.values():
        for (_, resource), amount in tree.root.quota.items():
            in_quotas[resource] += amount * (resource != PODS)
    return on_nodes, in_quotas
