"""The facts that nodes would report if all work ran as expected. In a forecast, this stands in for the nodes."""

from collections.abc import Iterator
from math import inf

from ...events import log
from ...events.ids import GrantId
from ...projections.state.cluster import Cluster
from ...projections.state.keyed_heap import KeyedHeap
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..lifecycle.attempts import finished_unseen
from ..lifecycle.launch import by_node
from ..lifecycle.losses import grants_on

GRANTS_IN_PASS = 100  # More that are due at the same time go into the next pass, so that each pass stays short.


class ExpectedFacts:
    """Work succeeds at its expected end, exits at once when it is stopped, and is prepared at once.

    A node that is down for its maintenance is back when that ends. Any other that is silent or dead stays so.
    """

    def __init__(self, cluster: Cluster, now: float) -> None:
        self._cluster = cluster
        self._due: KeyedHeap[tuple[float, GrantId], Grant] = KeyedHeap()  # Some of these may have ended since.
        self._due_at: dict[Grant, float] = {}
        self._returning: list[Node] = []
        self._busy_groups: list[Grant] = []  # Past their expected end, but with work in them.
        for grant in cluster.grants.values():
            self._expect(grant, now)

    def next_at(self) -> float:
        """When the next fact is due."""
        if self._returning:
            return self._cluster.now
        return self._due.first_key()[0] if self._due else inf

    def note(self, event: log.Event) -> None:
        """Take note of an event, once its pass is over."""
        cluster, grant = self._cluster, None
        match event["type"]:
            case "workload.admitted":
                grant = cluster.grants.get(GrantId(event["seq"]))
            case "grant.cleared" | "grant.stopped" | "workload.preempted" | "bundle.committed" | "bundle.placed":
                grant = cluster.grants.get(event["grant"])
            case "workload.ended":
                while self._busy_groups:
                    self._plan(self._busy_groups.pop(), cluster.now)
            case "node.maintenance_ended" if (node := cluster.nodes.by_name[event["node"]]).down_since_maintenance:
                self._returning.append(node)
            case "node.reachable":
                for each in grants_on(cluster, cluster.nodes.by_name[event["node"]]):
                    self._expect(each, cluster.now)
        if grant:
            self._expect(grant, cluster.now)

    def take(self, now: float) -> Iterator[log.Fact]:
        """The facts that are due by now. Take each only once the one before it is folded."""
        while self._returning:
            yield _return_of(self._returning.pop())
        for _ in range(GRANTS_IN_PASS):
            if self.next_at() > now:
                return
            grant = self._due.first()
            self._due.drop((self._due_at.pop(grant), grant.id))
            if grant.id in self._cluster.grants:
                yield from self._next_step(grant)

    def _expect(self, grant: Grant, now: float) -> None:
        if grant.awaiting_exit or grant.awaited_until is not None:
            return  # The core goes on with it: when others have exited, or when its patience ends.
        at_once = grant.stopped or _unprepared(grant) or self._awaited_starts(grant)
        self._plan(grant, now if at_once else max(now, _expected_end(grant, now)))

    def _plan(self, grant: Grant, at: float) -> None:
        if grant in self._due_at:
            self._due.drop((self._due_at[grant], grant.id))
        self._due_at[grant] = at
        self._due.put((at, grant.id), grant)

    def _awaited_starts(self, grant: Grant) -> list[log.TaskStarted]:
        """The starts that are yet to be reported, and that other work may wait for. The rest would decide nothing."""
        unreported = grant.indexes_by_workload("granted") if grant.launched and not grant.stopped else {}
        return [
            {"type": "task.started", "grant": grant.id, "workload": workload_id, "indexes": indexes}
            for workload_id, indexes in unreported.items()
            if self._cluster.workloads[workload_id].dependants
        ]

    def _next_step(self, grant: Grant) -> Iterator[log.Fact]:
        if starts := self._awaited_starts(grant):
            yield from starts
            self._expect(grant, self._cluster.now)
        elif grant.launched or not grant.shape.on_nodes:
            yield from _exits(grant)
        elif bundles := _unprepared(grant):
            for node, numbers in by_node(grant, bundles).items():
                yield {
                    "type": "bundle.prepared",
                    "grant": grant.id,
                    "workload": grant.workload,
                    "bundles": numbers,
                    "node": node.name,
                }
        elif grant.shape.kind == "group" and (group := self._cluster.workloads.get(grant.workload)):
            if group.members:
                self._busy_groups.append(grant)
            else:
                yield {"type": "workload.cancelled", "workload": group.id}


def _expected_end(grant: Grant, now: float) -> float:
    """A lease was filled by how long its shape's tasks have been taking, which is known even with no user."""
    if len(grant.tasks) > 1 and grant.shape.task_s is not None:
        return grant.started_at + len(grant.tasks) * grant.shape.task_s
    return grant.expected_end(now)


def _unprepared(grant: Grant) -> list[int]:
    return grant.bundles_in("placed") if grant.shape.two_phase and not grant.awaiting_exit else []


def _exits(grant: Grant) -> Iterator[log.TaskFinished]:
    """The end of all that runs under a grant: of each task of a lease, or of each rank of a gang."""
    for workload_id, indexes in grant.indexes_by_workload().items():
        finished = finished_unseen(grant, workload_id, indexes)
        if grant.stopped:
            finished["ending"] = "stopped"
        else:
            finished["exit_code"] = 0
        if grant.ranks is None:
            yield finished
        for rank in sorted(grant.ranks or ()):
            yield finished | {"rank": rank}


def _return_of(node: Node) -> log.Fact:
    if node.alive:
        return {"type": "node.reachable", "node": node.name}
    joined: log.NodeJoined = {
        "type": "node.joined",
        "node": node.name,
        "incarnation": node.incarnation,
        "address": node.address,
        "capacity": node.capacity,
        "labels": node.labels,
        "taints": node.taints,
    }
    if node.slots:
        joined["slots"] = node.slots
    return joined
