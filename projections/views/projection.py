"""The views: records of workloads, nodes and queues, kept beside the fold.

An event only marks what it touches. Records are made when they are asked for, so many events cost one write.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple, assert_never

from ...events import limits
from ...events.ids import GrantId, WorkloadId
from ...events.log import Event, WorkloadEnded
from ...events.workload_specs import Kind
from ..fold import apply
from ..state.cluster import Cluster
from ..state.names import ByNameAndUser, drop_name, enter_name
from ..state.remembered import Remembered
from ..state.workloads import Grant, Shape
from . import totals
from .cluster import node_record, queue_record
from .loans import with_loans
from .records import DeathRecord, NodeRecord, QueueRecord, Wait, WorkloadRecord, WorkloadState
from .used import note_used
from .workloads import new_record, note, recovered_record, refresh, shape_id

# How many finished records are kept. Calls have their own limit, or a minute of them would displace all jobs.
JOBS_KEPT = 100_000
CALLS_KEPT = 20_000
FEWEST_KEPT = 100  # Of each, however short of room the store is, so that whoever waits for a job sees how it ended.
INHERITED_KEPT_S = 7 * 86_400  # How long a job that didn't succeed keeps the variables that it inherited, for a rerun.
_CALLS: tuple[Kind, ...] = ("call", "rq")
_MAY_SPLIT_SHAPES = frozenset({"term.started", "quotas.applied", "quotas.deleted"})

Summary = Callable[[Cluster, Shape], str]


class FinishedRef(NamedTuple):
    """What a store needs in order to delete a finished record: the keys of its indexes, and the data beside it."""

    id: WorkloadId
    name: str | None
    queue: str
    user: str | None
    state: WorkloadState
    has_environment: bool
    payload: str | None  # Only for detached work. A client deletes its other payloads itself.
    owner: str | None  # Only on a shared cluster,
    size_bytes: int  # and so is this.
    ended_at: float


class _Exiting(NamedTuple):
    """A workload that has ended, as by a cancellation, whose processes have yet to exit and report what they used."""

    record: WorkloadRecord
    grants: set[GrantId]


class StoredViews(NamedTuple):
    records: Iterable[WorkloadRecord]
    names: ByNameAndUser[WorkloadId]
    nodes: Iterable[NodeRecord] = ()


@dataclass(slots=True)
class ViewChanges:
    """What a store must write in order to catch up. A value of None is to be deleted."""

    # Each record, with the state under which the store has it now, or None if it is new.
    workloads: list[tuple[WorkloadRecord, WorkloadState | None]] = field(default_factory=list)
    forgotten: list[FinishedRef] = field(default_factory=list)
    losing_inherited: list[FinishedRef] = field(default_factory=list)  # Their inherited variables are to go.
    each: dict[str, list[str] | None] = field(default_factory=dict)
    names: dict[str, dict[str, WorkloadId] | None] = field(default_factory=dict)
    waits: dict[str, Wait | None] = field(default_factory=dict)
    nodes: dict[str, NodeRecord | None] = field(default_factory=dict)
    queues: dict[str, QueueRecord | None] = field(default_factory=dict)
    totals: Counter[str] = field(default_factory=Counter)  # Increments, not new values.


class Projection:
    """Folds events into a cluster, and keeps its views.

    It is used in one of two ways. The projector calls `take_changes`, and writes the result to its store. A reader of
    history has no store, and calls `workloads`, `nodes` and `queues`.
    """

    def __init__(self, cluster: Cluster | None = None, stored: StoredViews | None = None) -> None:
        """`stored` is what a store holds at the cluster's position. Without it, records are made from the cluster."""
        self.cluster = cluster or Cluster()
        self.records: dict[WorkloadId, WorkloadRecord] = {}
        self.names: ByNameAndUser[WorkloadId] = {}
        # Calls and RQ jobs are under True, and all other workloads under False.
        self._finished: dict[bool, Remembered[FinishedRef]] = {False: Remembered(), True: Remembered()}
        self._finished_bytes: Counter[str | None] = Counter()  # By owner.
        self._with_inherited: OrderedDict[WorkloadId, FinishedRef] = OrderedDict()  # Ended ones, oldest first.
        self._exiting: dict[WorkloadId, _Exiting] = {}
        self._deaths: dict[str, DeathRecord] = {}  # Each node's latest. No decision needs it, so the state lacks it.
        self._counts: Counter[tuple[str, WorkloadState]] = Counter()
        self._changes = ViewChanges()
        self._touched: dict[WorkloadId, WorkloadState | None] = {}  # By id, the state that the store has.
        self._touched_shapes: set[bytes] = set()
        self._touched_nodes: set[str] = set()
        self._touched_queues: set[str] = set()
        self._stored_nodes = set(self.cluster.nodes.by_name)
        self._stored_queues = set(self.cluster.quotas.queues)
        self._local_queues: dict[str, list[str]] = {}
        self._refreshed_seq: int | None = None
        self._quotas_or_nodes_changed = True  # If so, any shape may wait for a new reason.
        if stored is None:
            self._touched_nodes.update(self._stored_nodes)
            for workload in self.cluster.workloads.values():
                self._add(recovered_record(workload), workload.each)
        else:
            self.names = stored.names
            self._deaths = {node["name"]: node["death"] for node in stored.nodes if "death" in node}
            self._restore(stored.records)

    def _restore(self, stored: Iterable[WorkloadRecord]) -> None:
        grants_of: dict[WorkloadId, set[GrantId]] = {}
        for grant in self.cluster.grants.values():
            for workload_id in grant.indexes_by_workload("void"):
                grants_of.setdefault(workload_id, set()).add(grant.id)
        finished = []
        for record in stored:
            if record["ended_seq"]:
                finished.append((record["ended_seq"], record["kind"] in _CALLS, _finished_ref(record)))
                if record["id"] in grants_of:
                    self._exiting[record["id"]] = _Exiting(record, grants_of[record["id"]])
            else:
                self.records[record["id"]] = record
                self._counts[record["queue"], record["state"]] += 1
        for _, is_call, finished_ref in sorted(finished):
            self._keep(finished_ref, is_call)
        self._changes.losing_inherited.clear()  # Those of successes went in the write that stored their records.

    def apply(self, event: Event) -> None:
        """Mark what an event touches, and fold it. Cases are tried in order, so the most frequent come first."""
        match event["type"]:
            case "task.started" | "task.finished":
                self._touch_grant(event["grant"])
                self._note(event["workload"], event)
            case "workload.submitted":
                totals.count(self._changes.totals, event, None)
                self._add(new_record(event), event.get("each"))
            case "workload.ended":
                self._end(event)
            case "workload.admitted" | "bundle.placed" | "grant.reinstated":
                if event["type"] == "bundle.placed":
                    self._touch_grant(event["grant"])
                self._touched_nodes.update(spot["node"] for spot in event["spots"])
                self._note(event["workload"], event)
            case "cohort.requeued":
                totals.count(self._changes.totals, event, None)
            case "workload.parked" | "workload.updated" | "workload.cancelled" | "task.requeued" | "task.ended":
                self._note(event["workload"], event)
            case "workload.requeued" | "workload.signalled" | "grant.renewed":
                self._note(event["workload"], event)
            case "lease.extended":
                self._touch_grant(event["grant"])
                for workload_id in event["tasks"]:
                    self._touch(workload_id)
            case "grant.ended" | "grant.cleared":
                grant = self._touch_grant(event["grant"])
                for workload_id in grant.indexes_by_workload() if grant else [event["workload"]]:
                    self._note(workload_id, event)
            case (
                "lease.returned"
                | "grant.awaited"
                | "grant.stopped"
                | "workload.preempted"
                | "bundle.prepared"
                | "bundle.refused"
                | "bundle.committed"
                | "bundle.returned"
            ):
                self._touch_grant(event["grant"])
                self._note(event["workload"], event)
            case (
                "node.joined"
                | "node.capacity_changed"
                | "node.gpus_occupied"
                | "node.gpus_failed"
                | "node.accounts_missing"
                | "node.cordoned"
                | "node.uncordoned"
                | "node.maintenance_planned"
                | "node.maintenance_cancelled"
                | "node.maintenance_began"
                | "node.maintenance_ended"
                | "node.unreachable"
                | "node.reachable"
                | "node.lost"
            ):
                self._touch_node(event["node"])
                if event["type"] == "node.lost":
                    self._deaths[event["node"]] = {"time": event["time"], "reason": event["reason"]}
                self._quotas_or_nodes_changed = True
            case "quotas.applied" | "quotas.deleted":
                self._quotas_or_nodes_changed = True
            case "user.identified" | "token.revoked" | "actor.awaited":
                pass
            case "term.started" if event.get("shared"):
                self._touched_nodes.update(self.cluster.nodes.by_name)  # From now on, some may be only for one user.
            case "term.started" | "deadline.reached" | "event.rejected" | "client.left" | "pass.paused":
                pass  # No view shows these.
            case _:
                assert_never(event)
        if event["type"] in _MAY_SPLIT_SHAPES:
            self._apply_and_follow_shapes(event)
        else:
            apply(self.cluster, event)
        for workload in self.cluster.unblocked:
            self._touch(workload.id)

    def _apply_and_follow_shapes(self, event: Event) -> None:
        """Fold an event, and mark the workloads that it gives a shape of their user's own."""
        before = {(key, shape.references) for key, shape in self.cluster.shapes.items()}
        apply(self.cluster, event)
        after = {(key, shape.references) for key, shape in self.cluster.shapes.items()}
        if changed := {key for key, _ in before ^ after}:
            self._touched_shapes.update(changed)
            for workload in self.cluster.workloads.values():
                if workload.shape.key in changed:
                    self._touch(workload.id)

    def _note(self, workload_id: WorkloadId, event: Event) -> None:
        """Count an event, and note it in the record of a workload. One that has ended only learns what it used."""
        if workload := self.cluster.workloads.get(workload_id):
            totals.count(self._changes.totals, event, workload)
            note(self._touch(workload_id), self.cluster, event)
        elif event["type"] == "task.finished" and workload_id in self._exiting:
            record = self._exiting[workload_id].record
            note_used(record, event)
            self.records[workload_id] = record
            self._touched.setdefault(workload_id, record["state"])

    def _end(self, event: WorkloadEnded) -> None:
        if not (workload := self.cluster.workloads.get(event["workload"])):
            return
        record = self.records[workload.id]
        self._counts[record["queue"], record["state"]] -= 1
        self._note(workload.id, event)
        if workload.grants:
            self._exiting[workload.id] = _Exiting(record, set(workload.grants))
        self._keep(_finished_ref(record), record["kind"] in _CALLS)

    def _touch_node(self, name: str) -> None:
        """Mark a node, and if it is silent, the workloads whose records say so."""
        self._touched_nodes.add(name)
        if (node := self.cluster.nodes.by_name.get(name)) and node.silent_since is not None:
            for workload_id in {
                self.cluster.grants[each].workload for each in node.grants
            } & self.cluster.workloads.keys():
                self._touch(workload_id)

    def _touch_grant(self, grant_id: GrantId) -> Grant | None:
        """Mark the nodes and the queue of a grant, and return it, unless it has ended."""
        if grant := self.cluster.grants.get(grant_id):
            self._touched_nodes.update(placement.node.name for placement in grant.placements if placement)
            if grant.queue:
                self._touched_queues.add(grant.queue.name)
        return grant

    def _touch(self, workload_id: WorkloadId) -> WorkloadRecord:
        record = self.records[workload_id]
        self._touched.setdefault(workload_id, record["state"])
        self._touched_shapes.add(self.cluster.workloads[workload_id].shape.key)
        return record

    def _add(self, record: WorkloadRecord, each: list[str] | None) -> None:
        workload_id = record["id"]
        self.records[workload_id], self._touched[workload_id] = record, None
        self._counts[record["queue"], record["state"]] += 1
        if name := record["name"]:
            enter_name(self.names, name, record["user"], workload_id)
            self._changes.names[name] = self.names[name]
        if each:
            self._changes.each[workload_id] = each

    def _keep(self, finished_ref: FinishedRef, is_call: bool) -> None:
        """Keep a finished record, and forget those that then pass the limits."""
        if finished_ref.has_environment or finished_ref.payload:
            if finished_ref.state == "succeeded":
                self._changes.losing_inherited.append(finished_ref)
            else:
                self._with_inherited[finished_ref.id] = finished_ref
        finished, owner = self._finished[is_call], finished_ref.owner
        for oldest in finished.add(owner, finished_ref, CALLS_KEPT if is_call else JOBS_KEPT):
            self._forget(oldest)
        if owner:
            self._finished_bytes[owner] += finished_ref.size_bytes
            while self._finished_bytes[owner] > limits.BYTES_OF_USER and len(finished.by_owner[owner]) > 1:
                self._forget(finished.take_oldest_of(owner))

    def expire_inherited(self, now: float) -> bool:
        """Have the inherited variables removed of jobs that ended long enough ago. Returns whether there were any."""
        ended = self._with_inherited.values()
        expired = list(takewhile(lambda each: each.ended_at + INHERITED_KEPT_S <= now, ended))
        self._changes.losing_inherited += [self._with_inherited.pop(each.id) for each in expired]
        return bool(expired)

    def forget_oldest(self) -> int:
        """Forget up to a tenth of the finished records ahead of their time, and return how many that was."""
        oldest = [
            finished_ref
            for finished in self._finished.values()
            if finished.count > FEWEST_KEPT
            for finished_ref in finished.take_oldest(min(finished.count // 10, finished.count - FEWEST_KEPT))
        ]
        for finished_ref in oldest:
            self._forget(finished_ref)
        return len(oldest)

    def _forget(self, finished_ref: FinishedRef) -> None:
        changes = self._changes
        self.records.pop(finished_ref.id, None)
        self._with_inherited.pop(finished_ref.id, None)
        self._finished_bytes[finished_ref.owner] -= finished_ref.size_bytes
        self._exiting.pop(finished_ref.id, None)
        changes.each.pop(finished_ref.id, None)
        stored_state = self._touched.pop(finished_ref.id, None)
        changes.forgotten.append(finished_ref._replace(state=stored_state) if stored_state else finished_ref)
        if name := finished_ref.name:
            drop_name(self.names, name, finished_ref.user, only=finished_ref.id)
            changes.names[name] = self.names.get(name)

    def _refresh(self) -> None:
        if self._refreshed_seq == self.cluster.seq:
            return
        self._refreshed_seq = self.cluster.seq
        for workload_id in self._touched:
            record = self.records[workload_id]
            if workload := self.cluster.workloads.get(workload_id):
                self._counts[record["queue"], record["state"]] -= 1
                refresh(record, self.cluster)
                self._counts[record["queue"], record["state"]] += 1
                self._touched_shapes.add(workload.shape.key)

    def take_changes(self, summary: Summary) -> ViewChanges:
        """What has changed since the last call. Finished records are the store's to keep from here on."""
        self._refresh()
        cluster, changes, self._changes = self.cluster, self._changes, ViewChanges()
        book, nodes = cluster.quotas, cluster.nodes.by_name
        changes.workloads = [(self.records[workload_id], stored) for workload_id, stored in self._touched.items()]
        for record, _ in changes.workloads:
            if record["ended_seq"]:
                del self.records[record["id"]]
        self._exiting = {key: each for key, each in self._exiting.items() if cluster.grants.keys() & each.grants}
        for name in {record["queue"] for record, _ in changes.workloads} | {each.queue for each in changes.forgotten}:
            self._touched_queues.update(queue.name for queue in [book.queue_behind(name)] if queue)
        if self._quotas_or_nodes_changed or len(book.queues) != len(self._stored_queues):
            self._touch_all()
        changes.waits = {
            shape_id(key): _wait(cluster, cluster.shapes.get(key), summary) for key in self._touched_shapes
        }
        for name in self._touched_nodes:
            changes.nodes[name] = node_record(cluster, nodes[name], self._deaths.get(name)) if name in nodes else None
        for name in self._touched_queues:
            changes.queues[name] = self._queue(name)
        for touched in (self._touched, self._touched_shapes, self._touched_nodes, self._touched_queues):
            touched.clear()
        return changes

    def _touch_all(self) -> None:
        nodes, queues = self.cluster.nodes.by_name.keys(), self.cluster.quotas.queues.keys()
        self._touched_shapes.update(self.cluster.shapes)
        self._touched_nodes.update(self._stored_nodes - nodes)
        self._touched_queues.update(self._stored_queues, queues)
        self._stored_nodes, self._stored_queues, self._quotas_or_nodes_changed = set(nodes), set(queues), False
        self._local_queues = self._local_queues_by_queue()
        self._deaths = {name: death for name, death in self._deaths.items() if name in nodes}

    def _local_queues_by_queue(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name, local in sorted(self.cluster.quotas.local_queues.items()):
            names.setdefault(local["queue"], []).append(name)
        return names

    def _queue(self, name: str) -> QueueRecord | None:
        """A queue's record, or None if it is gone. The built-in queue goes once it is idle and others are declared."""
        book = self.cluster.quotas
        if name not in book.queues:
            return None
        record = queue_record(book.queues[name], self._local_queues.get(name, []), self._counts)
        takes_work = name in book.declared or not book.declared or record["local_queues"]
        return record if takes_work or record["pending"] or record["running"] else None

    def workloads(self, summary: Summary) -> list[WorkloadRecord]:
        """All records, oldest first, each with why it waits."""
        self._refresh()
        waits = {shape_id(key): _wait(self.cluster, shape, summary) for key, shape in self.cluster.shapes.items()}
        return [
            {**record, "waits": wait} if (wait := waits.get(record.get("shape", ""))) else record
            for record in self.records.values()
        ]

    def nodes(self) -> list[NodeRecord]:
        nodes = sorted(self.cluster.nodes.by_name.items())
        return [node_record(self.cluster, node, self._deaths.get(name)) for name, node in nodes]

    def queues(self) -> list[QueueRecord]:
        self._refresh()
        self._local_queues = self._local_queues_by_queue()
        return with_loans(filter(None, map(self._queue, self.cluster.quotas.queues)))

    def totals(self) -> dict[str, int]:
        return dict(self._changes.totals)


def _finished_ref(record: WorkloadRecord) -> FinishedRef:
    submission = record["submission"]
    program = submission.get("program", {})
    return FinishedRef(
        record["id"],
        record["name"],
        record["queue"],
        record["user"],
        record["state"],
        program.get("env", False),
        program.get("payload") if submission.get("detached") else None,
        submission.get("owner"),
        submission.get("size_bytes", 0),
        record["ended_at"] or 0,
    )


def _wait(cluster: Cluster, shape: Shape | None, summary: Summary) -> Wait | None:
    if shape is None or not shape.waiting:
        return None
    return {"reason": shape.parking.reason if shape.parking else None, "text": summary(cluster, shape)}
