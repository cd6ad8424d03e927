"""What a log says about the work itself, apart from how it was scheduled: what came when, and how long it ran."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from ....events import log
from ....events.ids import GrantId, TaskId, WorkloadId
from ....events.log import Fact, workload_of
from ....projections.state.cluster import Cluster
from ....projections.state.nodes import Node
from ....projections.state.workloads import Grant, Workload
from ...simulation import Run
from ..verify import unstamped

# How the types begin of the facts that the rerun plays again.
_ARRIVALS = ("workload.submitted", "workload.updated", "workload.requeued", "actor.awaited", "quotas.", "node.")
_INTERRUPTIONS = ("stopped", "lost", "node_fault")


class Moment(NamedTuple):
    """Arrivals of one moment are played in one pass."""

    time: float
    first_seq: int  # Of the recorded pass.
    afterwards: bool = False  # It is played after all else of that time, so the rerun may come to it by itself.


class Interval(NamedTuple):
    began_at: float
    ended_at: float


class Recording:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._older = set(cluster.workloads)  # Submitted before the log's start, so left out.
        self.opening = list(_facts_that_make(cluster))
        self.arrivals: list[tuple[Moment, Fact]] = []
        self.runs: dict[TaskId, list[Run]] = {}  # The attempts that ended by themselves.
        # For a task whose last attempt didn't end by itself: from its first start to its end.
        self.spans: dict[TaskId, Interval] = {}
        self.interrupted_s: dict[tuple[TaskId, int], float] = {}  # How far an attempt got, by those that came before.
        self.callers: dict[GrantId, list[TaskId]] = {}  # The tasks of the grants that facts name as `caller`.
        self.last_work_pass = 0  # The pass in which the last task that had begun ended.
        self._pass = 0
        self.unstarted_tasks = 0
        self._longest_renewals_s: dict[WorkloadId, float] = {}
        self._first_starts: dict[TaskId, float] = {}
        self._last_starts: dict[TaskId, float] = {}
        self._accounted_until: dict[int, float] = {}  # By grant.
        self._seconds: defaultdict[str, float] = defaultdict(float)  # By queue, as are the attempts.
        self._attempts: Counter[str] = Counter()

    def note(self, event: log.Event) -> None:
        """See an event, just before it is folded."""
        workload_id = workload_of(event)
        cluster, now, self._pass = self._cluster, event["time"], event["pass"]
        if workload_id in self._older:
            return
        workload = cluster.workloads.get(workload_id) if workload_id else None
        if event["type"].startswith(_ARRIVALS) and "cause" not in event:
            self.arrivals.append((Moment(now, self._pass), unstamped(event)))
            if (event["type"] == "workload.submitted" or event["type"] == "actor.awaited") and "caller" in event:
                self.callers.setdefault(event["caller"], list(cluster.grants[event["caller"]].tasks))
        elif event["type"] == "grant.cleared":
            self._accounted_until[event["grant"]] = now
        elif workload is None:
            return
        elif event["type"] == "task.started":
            for index in event["indexes"]:
                self._first_starts.setdefault((workload.id, index), now)
                self._last_starts[workload.id, index] = now
        elif event["type"] == "grant.renewed":
            self._longest_renewals_s[workload.id] = max(event["time_s"], self._longest_renewals_s.get(workload.id, 0))
        elif event["type"] == "bundle.committed":
            self._first_starts.setdefault((workload.id, 0), now)
        elif event["type"] == "task.finished":
            self._finished(event, workload, cluster.grants[event["grant"]])
        elif event["type"] == "task.requeued" and event["attempted"]:
            self._requeued(workload, event["indexes"], now)
        elif event["type"] == "task.ended" and event["outcome"] == "cancelled":
            self._cut_short(workload, event["indexes"], Moment(now, self._pass))
        elif event["type"] == "task.ended":
            self._note_spans(workload, event["indexes"], now)
        elif event["type"] == "workload.ended":
            self._cut_short(workload, None, Moment(now, self._pass, afterwards=event["outcome"] != "cancelled"))

    def _finished(self, event: log.TaskFinished, workload: Workload, grant: Grant) -> None:
        """Note how long attempts ran. That is how long they held their slot, the delays of reports included."""
        if grant.ranks and len(grant.ranks) > 1:
            return
        indexes, since = event["indexes"], self._accounted_until.pop(grant.id, grant.admitted_at)
        held_s = event["time"] - since
        if len(grant.tasks) > len(indexes):  # A lease goes on, and its reports come in batches.
            held_s = min(held_s, event.get("seconds", held_s))
            self._accounted_until[grant.id] = since + held_s
        outcome, limit_s = grant.failure or event, workload.shape.requirements.get("time_s")
        if grant.stopped == "finished":  # The rank that reports last was only holding its node.
            outcome = {**event, "exit_code": 0}
            outcome.pop("ending", None)
        if outcome.get("ending") in _INTERRUPTIONS:
            return
        seconds = held_s / len(indexes)
        if workload.id in self._longest_renewals_s:
            limit_s = None  # Its attempts had limits of their own, and are played for as long as they ran.
        if limit_s and outcome.get("ending") == "timeout":
            # It must reach its limit again, as that counts in its user's history and a plain failure doesn't.
            seconds = max(seconds, limit_s + 0.001)
        elif limit_s:
            seconds = min(seconds, limit_s)
        exit_code = 0 if log.is_success(outcome) else outcome["exit_code"] or 1
        for index in indexes:
            self.runs.setdefault((workload.id, index), []).append(Run(seconds, exit_code))
            self._first_starts.pop((workload.id, index), None)
            self._last_starts.pop((workload.id, index), None)
        self._seconds[workload.shape.requirements["queue"]] += held_s
        self._attempts[workload.shape.requirements["queue"]] += len(indexes)
        self.last_work_pass = self._pass

    def _requeued(self, workload: Workload, indexes: list[int], now: float) -> None:
        for index in indexes:
            if (began_at := self._last_starts.pop((workload.id, index), None)) is not None:
                self.interrupted_s[(workload.id, index), workload.attempts_of(index).attempts] = now - began_at

    def _cut_short(self, workload: Workload, only: list[int] | None, moment: Moment) -> None:
        """Note that tasks were ended from outside, and have the rerun cancel them at that moment too."""
        if not workload.unfinished:
            return
        granted = [
            index
            for grant in (workload.grants or {}).values()
            for workload_id, index in grant.tasks
            if workload_id == workload.id
        ]
        indexes = [*granted, *(workload.attempt_counts or ()), 0] if only is None else only
        running = [
            index for index in self._note_spans(workload, indexes, moment.time) if not workload.unstarted.holds(index)
        ]
        self.unstarted_tasks += (workload.unfinished if only is None else len(only)) - len(running)
        withdrawal: log.WorkloadCancelled = {"type": "workload.cancelled", "workload": workload.id}
        self.arrivals.append((moment, withdrawal if only is None else {**withdrawal, "indexes": only}))

    def _note_spans(self, workload: Workload, indexes: list[int], now: float) -> list[int]:
        """Note from when to when each of these tasks ran, and return those that had begun at all."""
        begun = [index for index in dict.fromkeys(indexes) if (workload.id, index) in self._first_starts]
        for index in begun:
            self.spans[workload.id, index] = Interval(self._first_starts.pop((workload.id, index)), now)
            self.last_work_pass = self._pass
        return begun

    def close(self) -> None:
        """End the recording. What is still unfinished is withdrawn, after the last pass's arrivals have had a turn."""
        self._pass = self._cluster.seq + 1
        end = Moment(self._cluster.now, self._pass, afterwards=True)
        for workload in self._cluster.workloads.values():
            if workload.id not in self._older:
                self._cut_short(workload, None, end)
        self.arrivals.sort(key=itemgetter(0))
        for _, fact in self.arrivals:  # The rerun has other grants, and nobody renews those.
            if fact["type"] == "workload.submitted" and (limit_s := self._longest_renewals_s.get(fact["workload"])):
                fact["time_s"] = max(limit_s, fact.get("time_s", 0))

    def usual_run_s(self, queue: str) -> float | None:
        return self._seconds[queue] / self._attempts[queue] if self._attempts[queue] else None

    def notes(self) -> list[str]:
        notes = {
            "Tasks that started and never finished ({:,}) were cancelled, lost or still running. "
            "Each runs for as long as the log shows.": len(self.spans),
            "Tasks that were still waiting when they were cancelled or the log ended ({:,}) leave at that same time. "
            "If they start before it, they take their queue's mean run time.": self.unstarted_tasks,
            "Jobs that waited for calls or actors ({:,}) run for as long as the log shows, however long those wait "
            "here. Their calls arrive when they did, and get loans only if the caller runs by then.": len(self.callers),
            "Jobs that were submitted before the log's start ({:,}) are left out.": len(self._older),
        }
        return [note.format(count) for note, count in notes.items() if count]


def _facts_that_make(cluster: Cluster) -> Iterator[Fact]:
    """Facts that set up a state's quotas and nodes, for a log whose start has expired."""
    if not cluster.seq:
        return
    book = cluster.quotas
    yield {
        "type": "quotas.applied",
        "flavors": dict(book.flavors),
        "cohorts": dict(book.cohort_specs),
        "queues": {name: book.queues[name].spec for name in sorted(book.declared)},
        "local_queues": dict(book.local_queues),
        "priority_classes": dict(book.priority_classes),
        "fair_sharing": book.fair_sharing,
    }
    for node in cluster.nodes.by_incarnation.values():
        yield join_of(node)
        if users := cluster.nodes.missing_accounts.get(node.name):
            yield {"type": "node.accounts_missing", "node": node.name, "users": sorted(users)}
        for by, reason in node.cordons.items():
            if by != "maintenance":
                yield {"type": "node.cordoned", "node": node.name, "by": by, "reason": reason, "drain": False}
        for window in node.windows:
            yield {
                "type": "node.maintenance_planned",
                "node": node.name,
                "starts_at": window.starts_at,
                "ends_at": window.end_if_any,
                "reason": window.reason,
            }


def join_of(node: Node) -> log.NodeJoined:
    """The fact with which a node would join as it is now."""
    joined: log.NodeJoined = {
        "type": "node.joined",
        "node": node.name,
        "incarnation": node.incarnation,
        "address": node.address,
        "capacity": dict(node.capacity),
        "labels": node.labels,
        "taints": node.taints,
    }
    if node.slots:
        joined["slots"] = node.slots
    if node.only_for:
        joined["only_for"] = node.only_for
    return joined
