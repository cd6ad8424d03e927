"""What a log says about the work itself, apart from how it was scheduled: what came when, and how long it ran."""

from collections import Counter, defaultdict
from typing import Any

from ...events import log
from ...projections.cluster import Cluster
from ...projections.workloads import Grant, Task, Workload
from ..configuration import NOUNS, objects
from ..replay import unstamped
from ..simulation import Run

Fact = dict[str, Any]

_ARRIVALS = ("workload.submitted", "workload.updated", "quotas.", "node.")
_INSTANT_S = 0.001
_INTERRUPTIONS = ("stopped", "lost", "node_fault")


class Recording:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._older = set(cluster.workloads)  # Submitted before the log's start, so left out.
        self.opening = _facts_that_make(cluster)
        self.arrivals: list[tuple[float, Fact]] = []
        self.runs: dict[Task, list[Run]] = {}  # The attempts that ended by themselves.
        self.spans_s: dict[Task, float] = {}  # For a task with no such last attempt: from its first start to its end.
        self.last_work_at = 0.0
        self.unstarted_tasks = 0
        self._first_starts: dict[Task, float] = {}
        self._accounted_until: dict[int, float] = {}  # By grant.
        self._seconds: defaultdict[str, float] = defaultdict(float)  # By queue, as are the attempts.
        self._attempts: Counter[str] = Counter()

    def note(self, event: log.Event) -> None:
        """See an event, just before it is folded."""
        fields: Any = event
        cluster, now = self._cluster, event["time"]
        if fields.get("workload") in self._older:
            return
        workload = cluster.workloads.get(fields.get("workload"))
        if event["type"].startswith(_ARRIVALS) and "cause" not in event:
            self.arrivals.append((now, unstamped(event)))
        elif event["type"] == "grant.cleared":
            self._accounted_until[event["grant"]] = now
        elif workload is None:
            return
        elif event["type"] == "task.started":
            for index in event["indexes"]:
                self._first_starts.setdefault((workload.id, index), now)
        elif event["type"] == "bundle.committed":
            self._first_starts.setdefault((workload.id, 0), now)
        elif event["type"] == "task.finished":
            self._finished(event, workload, cluster.grants[event["grant"]])
        elif event["type"] == "task.ended" and event["outcome"] == "cancelled":
            self._cut_short(workload, event["indexes"], now)
        elif event["type"] == "task.ended":
            self._note_spans(workload, event["indexes"], now)
        elif event["type"] == "workload.ended":
            self._cut_short(workload, None, now)

    def _finished(self, event: log.TaskFinished, workload: Workload, grant: Grant) -> None:
        """An attempt lasts as long as it held its slot, so the delays of starting and reporting are played too."""
        if grant.ranks and len(grant.ranks) > 1:
            return
        indexes, since = event["indexes"], self._accounted_until.pop(grant.id, grant.admitted_at)
        held_s = event["time"] - since
        if len(grant.tasks) > len(indexes):  # A lease goes on, and its reports come in batches.
            held_s = min(held_s, event.get("seconds", held_s))
            self._accounted_until[grant.id] = since + held_s
        outcome, limit_s = grant.failure or event, grant.shape.needs.get("time_s")
        if outcome.get("ending") in _INTERRUPTIONS:
            return
        seconds = held_s / len(indexes)
        if limit_s and outcome.get("ending") != "timeout":
            seconds = min(seconds, limit_s)
        exit_code = 0 if outcome["exit_code"] == 0 and "ending" not in outcome else outcome["exit_code"] or 1
        for index in indexes:
            self.runs.setdefault((workload.id, index), []).append(Run(seconds, exit_code))
            self._first_starts.pop((workload.id, index), None)
        self._seconds[workload.shape.needs["queue"]] += held_s
        self._attempts[workload.shape.needs["queue"]] += len(indexes)
        self.last_work_at = event["time"]

    def _cut_short(self, workload: Workload, only: list[int] | None, now: float) -> None:
        """Tasks end, though not by themselves. Those that weren't running are withdrawn at the same time."""
        granted = [
            index
            for grant in (workload.grants or {}).values()
            for identity, index in grant.tasks
            if identity == workload.id
        ]
        begun = self._note_spans(workload, [*granted, *(workload.history or ()), 0] if only is None else only, now)
        running = {index for index in begun if not workload.todo.holds(index)}
        if only is None and workload.unfinished <= len(running) and workload.shape.kind != "group":
            return
        withdrawal: Fact = {"type": "workload.cancelled", "workload": workload.id}
        if only is not None:
            withdrawal["indexes"] = [index for index in only if index not in running]
        self.unstarted_tasks += (workload.unfinished if only is None else len(only)) - len(running)
        self.arrivals.append((now, withdrawal))

    def _note_spans(self, workload: Workload, indexes: list[int], now: float) -> list[int]:
        """Returns those of the tasks that had begun."""
        begun = [index for index in dict.fromkeys(indexes) if (workload.id, index) in self._first_starts]
        for index in begun:
            self.spans_s[workload.id, index] = now - self._first_starts.pop((workload.id, index))
            self.last_work_at = now
        return begun

    def close(self) -> None:
        """The log ends, just after its last pass, so what arrived in that pass gets its chance."""
        for workload in self._cluster.workloads.values():
            if workload.id not in self._older:
                self._cut_short(workload, None, self._cluster.now + _INSTANT_S)

    def usual_run_s(self, queue: str) -> float | None:
        return self._seconds[queue] / self._attempts[queue] if self._attempts[queue] else None

    def notes(self) -> list[str]:
        notes = [
            f"Tasks that started and never finished ({len(self.spans_s):,}) were cancelled, lost or still running. "
            "Each runs for as long as the log shows.",
            f"Tasks that were still waiting when they were cancelled or the log ended ({self.unstarted_tasks:,}) leave "
            "at that same time. If they start before it, they take their queue's mean run time.",
        ]
        if self._older:
            notes.append(f"Jobs that were submitted before the log's start ({len(self._older):,}) are left out.")
        return notes


def _facts_that_make(cluster: Cluster) -> list[Fact]:
    """The quotas and nodes of a log whose start has expired."""
    if not cluster.seq:
        return []
    book = cluster.quotas
    quotas: dict[str, object] = {kind: dict(objects(book, kind)) for kind in NOUNS}
    facts: list[Fact] = [{"type": "quotas.applied", **quotas, "fair_sharing": book.fair_sharing}]
    for node in cluster.nodes.by_incarnation.values():
        joined = {"node": node.name, "incarnation": node.incarnation, "address": node.address, "taints": node.taints}
        facts.append({"type": "node.joined", **joined, "capacity": dict(node.capacity), "labels": node.labels})
        for by, reason in node.cordons.items():
            facts.append({"type": "node.cordoned", "node": node.name, "by": by, "reason": reason, "drain": False})
    return facts
