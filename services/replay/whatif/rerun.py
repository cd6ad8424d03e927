"""Playing a recording on the virtual cluster."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import chain, groupby
from math import inf
from operator import itemgetter
from typing import Any

from ....events.ids import TaskId, WorkloadId
from ....projections.state.workloads import Workload
from ...intake.quota_changes import check_cohorts
from ...lifecycle.reactions import record_fact
from ...passes.current import Pass
from ...simulation import Run, VirtualCluster
from .overrides import Overrides
from .recording import Arrival, Moment, Recording
from .tally import Tally

_INSTANT_S = 0.001


class Rerun:
    def __init__(self, recording: Recording, changes: Overrides) -> None:
        self._recording, self._changes = recording, changes
        began_at = recording.arrivals[0][0].time if recording.arrivals else 0.0
        self._virtual = VirtualCluster(now=began_at, run_of=self._run_of, keep_events=True)
        self._cluster = self._virtual.cluster
        self.tally = Tally()
        # The core reads a workload's age from its id, so each gets the id that it would have had.
        self._ids: dict[WorkloadId, WorkloadId] = {}
        self._recorded_ids: dict[WorkloadId, WorkloadId] = {}
        self._span_ends: dict[TaskId, float] = {}  # When each task that never finished will have had its time.
        self._expiries: list[tuple[float, TaskId]] = []  # A heap of when to cancel them.
        self._overdue: set[TaskId] = set()  # Withdrawn by now, but still owed what the log shows of them.
        self._closing: dict[WorkloadId, None] = {}  # Likewise for groups.

    def play(self) -> None:
        self._set_up()
        for moment, arrivals in groupby(self._recording.arrivals, itemgetter(0)):
            self._advance(moment.time)
            if moment.afterwards:
                self._virtual.rest()
                self._count()
            with self._virtual.one_pass() as pass_:
                for _, fact in arrivals:
                    if not self._is_shutdown(fact, moment):
                        self._arrive(pass_, fact)
            self._count()
        self._advance(inf)
        self.tally.close(self._cluster)

    def admissions(self) -> list[WorkloadId]:
        """The recorded ids of the workloads, in the order that they were first admitted."""
        return [self._recorded_ids[workload_id] for workload_id in self.tally.admissions]

    def _set_up(self) -> None:
        with self._virtual.one_pass() as pass_:
            for fact in self._recording.opening:
                self._arrive(pass_, fact)
            quotas: Any = {"type": "quotas.applied", **self._changes.quotas}
            check_cohorts(self._cluster.quotas, quotas)
            record_fact(pass_, quotas)
            for name, node in self._changes.nodes.items():
                if node:
                    joined: Any = {"type": "node.joined", "node": name, "address": "", "capacity": node.resources}
                    joined |= {"labels": node.labels or {}, "taints": [each.logged() for each in node.taints or ()]}
                    record_fact(pass_, joined | {"incarnation": f"node-added-{name}"})
        self._count()

    def _advance(self, until: float) -> None:
        virtual = self._virtual
        while (due_at := min(virtual.next_due(), self._next_expiry())) < until:
            virtual.advance(due_at)
            virtual.rest()
            self._count()
            if self._next_expiry() <= virtual.now:
                with virtual.one_pass() as pass_:
                    self._expire(pass_)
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
        if recorded in recording.spans or task in self._overdue:
            heappush(self._expiries, (self._span_end(task), task))
            return Run()
        return runs[-1] if runs else Run(recording.usual_run_s(workload.shape.requirements["queue"]) or inf)

    def _span_end(self, task: TaskId) -> float:
        """The span begins when this is first asked."""
        now, span = self._virtual.now, self._recording.spans.get(self._recorded(task))
        return self._span_ends.setdefault(task, span.ended_at + (now - span.began_at) if span else now)

    def _arrive(self, pass_: Pass, recorded: Arrival) -> None:
        """The rerun may have gone another way, so a fact is played only where it still makes sense."""
        fact: Any = recorded
        changed: Any = self._changes.quotas
        cluster = self._cluster
        match fact:
            case {"type": "quotas.applied"}:
                for kind in fact.keys() & changed.keys():
                    fact = fact | {kind: _overridden(fact[kind], changed[kind])}
                check_cohorts(cluster.quotas, fact)
            case {"type": "quotas.deleted", "kind": kind, "name": name} if name in changed.get(kind, ()):
                return
            case {"node": name} if name in self._changes.nodes:
                return
            case {"type": "node.joined", "node": name} if (node := cluster.nodes.by_name.get(name)) and node.alive:
                return  # Its shutdown wasn't played.
            case {"type": "workload.submitted"}:
                self._submit(pass_, fact)
                return
            case {"type": "workload.updated" | "workload.cancelled", "workload": job}:
                if (workload := cluster.workloads.get(self._ids.get(job, WorkloadId("")))) is None:
                    return
                if fact["type"] == "workload.cancelled":
                    self._withdraw(pass_, workload, fact.get("indexes"))
                    return
                fact = fact | {"workload": workload.id}
        record_fact(pass_, fact)

    def _is_shutdown(self, fact: Arrival, moment: Moment) -> bool:
        """Whether a node leaves after the log's work, which takes longer now."""
        if fact["type"] not in ("node.lost", "node.cordoned") or moment.first_seq < self._recording.last_work_pass:
            return False
        return any(map(self._is_owed_any, self._cluster.workloads.values()))

    def _submit(self, pass_: Pass, recorded: Arrival) -> None:
        ids, workload_id = self._ids, WorkloadId(str(self._cluster.seq + 1))
        fact: Any = recorded | {"workload": workload_id}
        if "group" in fact:
            fact["group"] = ids.get(fact["group"])
            if fact["group"] not in self._cluster.workloads:
                return
        if "after" in fact:
            fact["after"] = [ids[each] for each in fact["after"] if each in ids]
        ids[recorded["workload"]], self._recorded_ids[workload_id] = workload_id, recorded["workload"]
        record_fact(pass_, fact)

    def _is_owed(self, workload: Workload, index: int) -> bool:
        """Whether the log shows more of a task than it has had."""
        recorded = self._recorded(task := (workload.id, index))
        if workload.attempts_of(index).retries < len(self._recording.runs.get(recorded, ())):
            return True
        return recorded in self._recording.spans and self._span_ends.get(task, inf) > self._virtual.now

    def _is_owed_any(self, workload: Workload) -> bool:
        members = map(self._cluster.workloads.__getitem__, workload.members or ())
        return any(self._is_owed(each, index) for each in (workload, *members) for index in _unfinished(each))

    def _withdraw(self, pass_: Pass, workload: Workload, only: list[int] | None) -> None:
        """Cancel the tasks that never ran, or have had their time. The others get it, however late they start."""
        if only is None and not self._is_owed_any(workload):
            record_fact(pass_, {"type": "workload.cancelled", "workload": workload.id})
        elif workload.shape.kind == "group" and self._is_owed_any(workload):
            self._closing[workload.id] = None
        else:
            meant = set(_unfinished(workload)) if only is None else workload.unfinished_among(only)
            owed = {index for index in meant if self._is_owed(workload, index)}
            self._overdue.update((workload.id, index) for index in owed)
            _cancel(pass_, workload, meant - owed)

    def _next_expiry(self) -> float:
        return min([self._expiries[0][0] if self._expiries else inf, *map(self._closes_at, self._closing)])

    def _closes_at(self, workload_id: WorkloadId) -> float:
        group = self._cluster.workloads.get(workload_id)
        if group is None:
            return self._virtual.now
        return inf if group.members else self._span_ends.get((workload_id, 0), inf)

    def _expire(self, pass_: Pass) -> None:
        """Work that never finished is cancelled, so that nothing takes it for a success."""
        workloads, expired = self._cluster.workloads, defaultdict(list)
        while self._expiries and self._expiries[0][0] <= pass_.now:
            workload_id, index = heappop(self._expiries)[1]
            expired[workload_id].append(index)
        for workload_id in [each for each in self._closing if self._closes_at(each) <= pass_.now]:
            del self._closing[workload_id]
            expired[workload_id].append(0)
        for workload_id, indexes in expired.items():
            if workload := workloads.get(workload_id):
                _cancel(pass_, workload, workload.unfinished_among(indexes))


def _unfinished(workload: Workload) -> Iterator[int]:
    return chain(workload.granted_indexes(), workload.unstarted.in_order())


def _cancel(pass_: Pass, workload: Workload, indexes: set[int]) -> None:
    if indexes:
        record_fact(pass_, {"type": "workload.cancelled", "workload": workload.id, "indexes": sorted(indexes)})


def _overridden(recorded: Any, changed: Any) -> Any:
    return {name: changed.get(name, spec) for name, spec in recorded.items()} if isinstance(recorded, dict) else changed
