"""Playing a recording on the virtual cluster. Workloads keep their recorded ids."""

from itertools import groupby
from math import inf
from operator import itemgetter
from typing import Any

from ...projections.workloads import Task, Workload
from ..configuration import check_cohorts
from ..passes import Pass
from ..reactions import accept
from ..simulation import Run, VirtualCluster
from .changes import Changes
from .recording import Fact, Recording
from .tally import Tally


class Rerun:
    def __init__(self, recording: Recording, changes: Changes) -> None:
        self._recording, self._changes = recording, changes
        began_at = recording.arrivals[0][0] if recording.arrivals else 0.0
        self._virtual = VirtualCluster(now=began_at, run_of=self._run_of, keep_events=True)
        self._cluster = self._virtual.cluster
        self._tally = Tally()
        self._span_ends: dict[Task, float] = {}  # When each task that never finished will have had its time.
        self._closing: dict[str, None] = {}  # Groups that were removed by now, and go once they have had their time.
        self._ran: dict[str, set[int]] = {}
        for identity, index in (*recording.runs, *recording.spans_s):
            self._ran.setdefault(identity, set()).add(index)

    def play(self) -> Tally:
        self._set_up()
        for at, arrivals in groupby(self._recording.arrivals, itemgetter(0)):
            self._advance(at)
            with self._virtual.one_pass() as step:
                for _, fact in arrivals:
                    self._arrive(step, fact)
            self._count()
        self._advance(inf)
        self._tally.close(self._cluster)
        return self._tally

    def _set_up(self) -> None:
        with self._virtual.one_pass() as step:
            for fact in self._recording.opening:
                self._arrive(step, fact)
            quotas: Any = {"type": "quotas.applied", **self._changes.quotas}
            check_cohorts(self._cluster.quotas, quotas)
            accept(step, quotas)
            for name, node in self._changes.nodes.items():
                if node:
                    joined: Any = {"type": "node.joined", "node": name, "address": "", "capacity": node.resources}
                    joined |= {"labels": node.labels or {}, "taints": node.taints or []}
                    accept(step, joined | {"incarnation": f"node-added-{name}"})
        self._count()

    def _advance(self, until: float) -> None:
        virtual = self._virtual
        while (due_at := min([virtual.next_due(), *map(self._closes_at, self._closing)])) < until:
            virtual.advance(due_at)
            with virtual.one_pass() as step:
                self._close_groups(step)
            self._count()
        virtual.advance(until)

    def _count(self) -> None:
        for event in self._virtual.events:
            if event["type"] == "bundle.committed":
                self._span_end((event["workload"], 0))
        self._tally.count(self._virtual.events, self._cluster)
        self._virtual.events.clear()

    def _run_of(self, workload: Workload, index: int) -> Run:
        task, now = (workload.id, index), self._virtual.now
        runs, retries = self._recording.runs.get(task, []), workload.past(index).retries
        if retries >= len(runs) and task in self._recording.spans_s:
            return Run(max(0, self._span_end(task) - now))
        if runs:
            return runs[min(retries, len(runs) - 1)]
        return Run(self._recording.usual_run_s(workload.shape.needs["queue"]) or inf)

    def _span_end(self, task: Task) -> float:
        """The span begins when this is first asked."""
        return self._span_ends.setdefault(task, self._virtual.now + self._recording.spans_s.get(task, inf))

    def _arrive(self, step: Pass, recorded: Fact) -> None:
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
            case {"type": "node.lost" | "node.cordoned"} if cluster.now >= self._recording.last_work_at:
                return  # The cluster was shut down after its work, which may take longer now.
            case {"type": "workload.submitted", "group": group} if group not in cluster.workloads:
                return
            case {"type": "workload.updated" | "workload.cancelled", "workload": job} if job not in cluster.workloads:
                return
            case {"type": "workload.cancelled", "workload": job}:
                self._withdraw(step, cluster.workloads[job], fact.get("indexes"))
                return
        accept(step, fact)

    def _withdraw(self, step: Pass, workload: Workload, only: list[int] | None) -> None:
        """Cancel the tasks that never ran, or have had their time. The others get it, however late they start."""
        ran = self._ran.get(workload.id, set())
        cancellation: Any = {"type": "workload.cancelled", "workload": workload.id}
        if ran and workload.shape.kind == "group":
            self._closing[workload.id] = None
            self._close_groups(step)
        elif not ran and only is None:
            accept(step, cancellation)
        else:
            granted = (task for grant in (workload.grants or {}).values() for task in grant.tasks)
            unfinished = {*workload.todo.in_order(), *(index for job, index in granted if job == workload.id)}
            owed = {index for index in unfinished & ran if self._span_ends.get((workload.id, index), inf) > step.now}
            if indexes := sorted((unfinished if only is None else unfinished.intersection(only)) - owed):
                accept(step, cancellation | {"indexes": indexes})

    def _closes_at(self, identity: str) -> float:
        group = self._cluster.workloads.get(identity)
        if group is None:
            return self._virtual.now
        return inf if group.members else self._span_ends.get((identity, 0), inf)

    def _close_groups(self, step: Pass) -> None:
        for identity in [each for each in self._closing if self._closes_at(each) <= self._virtual.now]:
            del self._closing[identity]
            if identity in self._cluster.workloads:
                accept(step, {"type": "workload.cancelled", "workload": identity})


def _overridden(recorded: Any, changed: Any) -> Any:
    return {name: changed.get(name, spec) for name, spec in recorded.items()} if isinstance(recorded, dict) else changed
