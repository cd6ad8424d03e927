"""Playing a recording on the virtual cluster."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import chain, groupby
from math import inf
from operator import itemgetter
from typing import cast

from ....events import log
from ....events.ids import TaskId, WorkloadId
from ....events.log import Fact
from ....events.quota_specs import Quotas
from ....projections.state.cluster import Cluster
from ....projections.state.nodes import Node
from ....projections.state.workloads import Workload
from ...intake.quota_changes import check_cohorts
from ...simulation import Run, VirtualCluster
from .overrides import Overrides
from .recording import Moment, Recording, join_of
from .tally import Tally

_INSTANT_S = 0.001
_OUTAGES = ("node.unreachable", "node.lost", "node.cordoned", "node.maintenance_planned")


class Rerun:
    def __init__(self, recording: Recording, overrides: Overrides) -> None:
        self._recording, self._overrides = recording, overrides
        began_at = recording.arrivals[0][0].time if recording.arrivals else 0.0
        self._virtual = VirtualCluster(now=began_at, run_of=self._run_of, keep_events=True)
        self._cluster = self._virtual.cluster
        self.tally = Tally()
        # The core reads a workload's age from its id, so each gets the id that it would have had.
        self._ids: dict[WorkloadId, WorkloadId] = {}
        self._recorded_ids: dict[WorkloadId, WorkloadId] = {}
        self._span_ends: dict[TaskId, float] = {}  # When each task that never finished will have had its time.
        self._expiries: list[tuple[float, TaskId]] = []  # A heap of when to cancel them.
        self._owed_time: set[TaskId] = set()  # Withdrawn, but yet to run for as long as the log shows.
        self._closing: dict[WorkloadId, None] = {}  # The same, for groups.

    def play(self) -> None:
        self._virtual.record(self._opening())
        self._count()
        for moment, arrivals in groupby(self._recording.arrivals, itemgetter(0)):
            self._advance(moment.time)
            if moment.afterwards:
                self._virtual.rest()
                self._count()
            wanted = (fact for _, fact in arrivals if not self._is_shutdown(fact, moment))
            self._virtual.record(chain.from_iterable(map(self._adapted, wanted)))
            self._count()
        self._advance(inf)
        self.tally.close(self._cluster)

    def admissions(self) -> list[WorkloadId]:
        """The recorded ids of the workloads, in the order that they were first admitted."""
        return [self._recorded_ids[workload_id] for workload_id in self.tally.admissions]

    def _opening(self) -> Iterator[Fact]:
        """The facts that set up the recorded quotas and nodes, and then the overriding ones."""
        yield from chain.from_iterable(map(self._adapted, self._recording.opening))
        check_cohorts(self._cluster.quotas, self._overrides.quotas)
        yield log.quotas_applied_fact(self._overrides.quotas)
        for name, node in self._overrides.nodes.items():
            if node:
                yield {
                    "type": "node.joined",
                    "node": name,
                    "incarnation": f"node-added-{name}",
                    "address": "",
                    "capacity": node.resources,
                    "labels": node.labels or {},
                    "taints": [each.logged() for each in node.taints or ()],
                }

    def _advance(self, until: float) -> None:
        virtual = self._virtual
        while (due_at := min(virtual.next_due(), self._next_expiry())) < until:
            virtual.advance(due_at)
            virtual.rest()
            self._count()
            if self._next_expiry() <= virtual.now:
                virtual.record(self._expired())
                self._count()
        virtual.advance(until)

    def _count(self) -> None:
        for event in self._virtual.events:
            if event["type"] == "bundle.committed" and self._is_group(event["workload"]):
                self._span_end((event["workload"], 0))
        self.tally.count(self._virtual.events, self._cluster)
        self._virtual.events.clear()

    def _is_group(self, workload_id: WorkloadId) -> bool:
        return workload_id in self._cluster.workloads and self._cluster.workloads[workload_id].shape.kind == "group"

    def _recorded(self, task: TaskId) -> TaskId:
        return self._recorded_ids[task[0]], task[1]

    def _run_of(self, workload: Workload, index: int) -> Run:
        recording, task, past = self._recording, (workload.id, index), workload.attempts_of(index)
        runs = recording.runs.get(recorded := self._recorded(task), [])
        if past.retries < len(runs):
            seconds, exit_code = runs[past.retries]
            if seconds <= (got_s := recording.interrupted_s.get((recorded, past.attempts), -1)):
                # The attempt that finished was the shorter, so it went on from where this one was stopped.
                seconds = min(got_s + max(seconds, _INSTANT_S), workload.shape.requirements.get("time_s", inf))
            return Run(seconds, exit_code)
        if recorded in recording.spans or task in self._owed_time:
            heappush(self._expiries, (self._span_end(task), task))
            return Run()
        return runs[-1] if runs else Run(recording.usual_run_s(workload.shape.requirements["queue"]) or inf)

    def _span_end(self, task: TaskId) -> float:
        """When a task that never finished will have run as long as in the log, counted from the first call."""
        now, span = self._virtual.now, self._recording.spans.get(self._recorded(task))
        return self._span_ends.setdefault(task, span.ended_at + (now - span.began_at) if span else now)

    def _adapted(self, fact: Fact) -> Iterable[Fact]:
        """What to play for a recorded fact. The rerun may have gone another way, so that can be nothing."""
        cluster, overrides = self._cluster, self._overrides
        if fact.get("node") in overrides.nodes:
            return []
        if fact["type"] != "node.joined" and "node" in fact and fact.get("node") not in cluster.nodes.by_name:
            return []  # It was dead at the log's start, and can still be cordoned.
        match fact["type"]:
            case "quotas.applied":
                fact = _overridden(fact, overrides.quotas)
                check_cohorts(cluster.quotas, fact)
            case "quotas.deleted" if fact["name"] in (overrides.quotas.get(fact["kind"]) or ()):
                return []
            case "node.unreachable":  # Here its work goes on, as only the log knows whether that outlasted the silence.
                return [{"type": "node.cordoned", "node": fact["node"], "by": "node", "reason": "", "drain": False}]
            case "node.joined" | "node.reachable" if (node := cluster.nodes.by_name.get(fact["node"])) and node.alive:
                return _back_in_service(cluster, node, fact)  # Its death wasn't played, or a new worker took it over.
            case "node.reachable":
                node = cluster.nodes.by_name.get(fact["node"])
                return [join_of(node)] if node else []
            case "workload.submitted":
                return self._submission(fact)
            case "workload.updated" | "workload.cancelled" | "workload.requeued" | "actor.awaited":
                if (workload := self._workload_for(fact["workload"])) is None:
                    return []
                if fact["type"] == "workload.cancelled":
                    return self._withdrawal(workload, fact.get("indexes"))
                fact = fact.copy()
                fact["workload"] = workload.id
                if fact["type"] == "actor.awaited":
                    self._adapt_caller(fact)
        return [fact]

    def _workload_for(self, recorded_id: WorkloadId) -> Workload | None:
        return self._cluster.workloads.get(self._ids[recorded_id]) if recorded_id in self._ids else None

    def _is_shutdown(self, fact: Fact, moment: Moment) -> bool:
        """Whether a fact takes a node away after the log's work was done, while the rerun still has some to do."""
        if fact["type"] not in _OUTAGES or moment.first_seq < self._recording.last_work_pass:
            return False
        return any(map(self._is_owed_any, self._cluster.workloads.values()))

    def _submission(self, recorded: log.WorkloadSubmitted) -> Iterator[Fact]:
        """A recorded submission, with the ids that it and the workloads it names have in the rerun."""
        ids, fact = self._ids, recorded.copy()
        fact["workload"] = workload_id = WorkloadId(str(self._cluster.seq + 1))
        if "group" in fact:
            if (group := self._workload_for(fact["group"])) is None:
                return
            fact["group"] = group.id
        ids[recorded["workload"]], self._recorded_ids[workload_id] = workload_id, recorded["workload"]
        self._adapt_caller(fact)
        if "after" in fact:
            fact["after"] = [ids[each] for each in fact["after"] if each in ids]
        if "dependencies" in fact:
            known = (each for each in fact["dependencies"] if each["workload"] in ids)
            fact["dependencies"] = [{**each, "workload": ids[each["workload"]]} for each in known]
        yield fact

    def _adapt_caller(self, fact: log.WorkloadSubmitted | log.ActorAwaited) -> None:
        """Have a fact name the grant under which its caller runs in the rerun, or no caller if that doesn't run."""
        for recorded_id, index in self._recording.callers[fact.pop("caller")] if "caller" in fact else ():
            if (workload := self._workload_for(recorded_id)) and (grant := workload.running_grant(index)):
                fact["caller"] = grant.id
                return

    def _is_owed(self, workload: Workload, index: int) -> bool:
        """Whether a task ran for longer in the log than it has in the rerun so far."""
        recorded = self._recorded(task := (workload.id, index))
        if workload.attempts_of(index).retries < len(self._recording.runs.get(recorded, ())):
            return True
        return recorded in self._recording.spans and self._span_ends.get(task, inf) > self._virtual.now

    def _is_owed_any(self, workload: Workload) -> bool:
        members = map(self._cluster.workloads.__getitem__, workload.members or ())
        return any(self._is_owed(each, index) for each in (workload, *members) for index in _unfinished(each))

    def _withdrawal(self, workload: Workload, only: list[int] | None) -> Iterator[Fact]:
        """Cancel the tasks that never ran, or have had their time. The others get it, however late they start."""
        if only is None and not self._is_owed_any(workload):
            yield {"type": "workload.cancelled", "workload": workload.id}
        elif workload.shape.kind == "group" and self._is_owed_any(workload):
            self._closing[workload.id] = None
        else:
            meant = set(_unfinished(workload)) if only is None else workload.unfinished_among(only)
            owed = {index for index in meant if self._is_owed(workload, index)}
            self._owed_time.update((workload.id, index) for index in owed)
            yield from _cancellation(workload, meant - owed)

    def _next_expiry(self) -> float:
        return min([self._expiries[0][0] if self._expiries else inf, *map(self._closes_at, self._closing)])

    def _closes_at(self, workload_id: WorkloadId) -> float:
        group = self._cluster.workloads.get(workload_id)
        if group is None:
            return self._virtual.now
        return inf if group.members else self._span_ends.get((workload_id, 0), inf)

    def _expired(self) -> Iterator[Fact]:
        """Cancel the work that never finished in the log and has now had its time, so none counts as a success."""
        workloads, expired = self._cluster.workloads, defaultdict(list)
        while self._expiries and self._expiries[0][0] <= self._virtual.now:
            workload_id, index = heappop(self._expiries)[1]
            expired[workload_id].append(index)
        for workload_id in [each for each in self._closing if self._closes_at(each) <= self._virtual.now]:
            del self._closing[workload_id]
            expired[workload_id].append(0)
        for workload_id, indexes in expired.items():
            if workload := workloads.get(workload_id):
                yield from _cancellation(workload, workload.unfinished_among(indexes))


def _back_in_service(cluster: Cluster, node: Node, recorded: log.NodeJoined | log.NodeReachable) -> Iterator[Fact]:
    """What to play when a node comes back that is still alive in the rerun. A new worker may offer something else."""
    if recorded["type"] == "node.joined":
        if node.failed_gpus:
            yield {"type": "node.gpus_failed", "node": node.name, "devices": [], "reason": ""}
        if node.name in cluster.nodes.missing_accounts:
            yield {"type": "node.accounts_missing", "node": node.name, "users": []}
        capacity, labels, taints = recorded["capacity"], recorded["labels"], recorded["taints"]
        if (capacity, labels, taints) != (node.capacity, node.labels, node.taints):
            yield {
                "type": "node.capacity_changed",
                "node": node.name,
                "capacity": dict.fromkeys(node.capacity, 0) | capacity,
                "labels": labels,
                "taints": taints,
            }
    if "node" in node.cordons:
        yield {"type": "node.uncordoned", "node": node.name, "by": "node"}


def _unfinished(workload: Workload) -> Iterator[int]:
    return chain(workload.granted_indexes(), workload.unstarted.in_order(), *(workload.blocked or ()))


def _cancellation(workload: Workload, indexes: set[int]) -> Iterator[Fact]:
    if indexes:
        yield {"type": "workload.cancelled", "workload": workload.id, "indexes": sorted(indexes)}


def _overridden(recorded: log.QuotasApplied, overrides: Quotas) -> log.QuotasApplied:
    """A change of quotas, in which each object that is overridden has its new form."""
    fields: dict[str, object] = dict(recorded)
    for kind, new in overrides.items():
        if isinstance(old := fields.get(kind), dict) and isinstance(new, dict):
            fields[kind] = {name: new.get(name, spec) for name, spec in old.items()}
        elif kind in fields:
            fields[kind] = new
    return cast(log.QuotasApplied, fields)
