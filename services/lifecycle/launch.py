"""From an admission to the orders that start it."""

import orjson

from ...events import log
from ...events.orders import PrepareOrder, StartOrder, Tasks
from ...events.quota_specs import DEFAULT_GRACE_S
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import BundlePlacement, Grant, Queue, Shape, Workload
from ..admission.hypothetical import WithoutGrants
from ..passes.current import Pass


def admit(
    pass_: Pass, shape: Shape, flavors: dict[str, str], spots: list[log.LoggedPlacement], borrows: bool = False
) -> None:
    """Grant the first task of a shape."""
    cluster, workload, queue = pass_.cluster, shape.waiting.first(), shape.queue
    index = workload.unstarted.first()
    event: log.WorkloadAdmitted = {
        "type": "workload.admitted",
        "workload": workload.id,
        "index": index,
        "attempt": workload.attempts_of(index).attempts + 1,
        "queue": queue.name if queue else shape.requirements["queue"],
        "flavors": flavors,
        "spots": spots,
    }
    if borrows:
        event["borrows"] = True
    if must_wait(cluster, queue, spots):
        event["held"] = True
    grant = cluster.grants[pass_.record(event)["seq"]]
    pass_.admissions += 1
    if queue:
        pass_.triggers.admitted.setdefault(queue, pass_.cause)
    if not grant.awaiting_exit:
        launch(pass_, grant)


def must_wait(cluster: Cluster, queue: Queue | None, spots: list[log.LoggedPlacement]) -> bool:
    """Whether stopped work may still be using the quota or the nodes."""
    if not cluster.exiting:
        return False
    if any(cluster.nodes.by_name[spot["node"]].exiting for spot in spots):
        return True
    return bool(queue and queue.group_of and any(member.exiting for member in queue.tree.queues))


def clear_held(pass_: Pass) -> None:
    """Launch the held grants that fit beside what really runs: the stopped that are still there, and not the held."""
    cluster = pass_.cluster
    if not cluster.awaiting_exit:
        return
    held, cleared = sorted(cluster.awaiting_exit.values(), key=lambda grant: grant.id), []
    for grant in cluster.exiting.values():
        grant.occupy()
    with WithoutGrants(held) as unstarted:
        for grant in held:
            if _really_fits(grant):
                unstarted.put_back(grant)
                cleared.append(grant)
    for grant in cluster.exiting.values():
        grant.occupy(-1)
    for grant in cleared:
        pass_.record({"type": "grant.cleared", "grant": grant.id, "workload": grant.workload})
        launch(pass_, grant)


def _really_fits(grant: Grant) -> bool:
    queue = grant.queue
    if queue and not queue.fits(queue.limited(grant.charge)) and any(each.exiting for each in queue.tree.queues):
        return False
    placements = [placement for placement in grant.placements if placement and placement.node.exiting]
    rooms = {placement.room: placement.room.copy() for placement in placements}
    for placement in placements:
        if not rooms[placement.room].fits_on(placement.bundle, placement.devices):
            return False
        rooms[placement.room].take(placement.bundle, placement.devices)
    return True


def launch(pass_: Pass, grant: Grant) -> None:
    if grant.shape.two_phase:
        for node, bundles in by_node(grant, grant.bundles_in("placed")).items():
            prepare: PrepareOrder = {"order": "prepare", "grant": grant.id, "bundles": bundles}
            if grant.shape.kind != "group" and 0 in bundles:
                prepare["port"] = True
            pass_.order(node, prepare)
    elif grant.shape.on_nodes:
        (placement,) = filter(None, grant.placements)
        pass_.starts[grant] = _start(pass_.cluster, grant, placement)
        pass_.order(placement.node, pass_.starts[grant])
    else:
        indexes = grant.indexes_by_workload()[grant.workload]
        pass_.record({"type": "task.started", "grant": grant.id, "workload": grant.workload, "indexes": indexes})


def commit(pass_: Pass, grant: Grant) -> None:
    """The second phase, once every node has prepared."""
    bundles = grant.bundles_in("prepared")
    pass_.record({"type": "bundle.committed", "grant": grant.id, "workload": grant.workload, "bundles": bundles})
    if grant.shape.kind == "group":
        pass_.triggers.bundle_freed.setdefault(grant.workload, pass_.cause)
        for node, numbers in by_node(grant, bundles).items():
            pass_.order(node, {"order": "commit", "grant": grant.id, "bundles": numbers})
        return
    placements = list(filter(None, grant.placements))
    for rank, placement in enumerate(placements):
        start = _start(pass_.cluster, grant, placement)
        start["gang"] = {
            "rank": rank,
            "size": len(placements),
            "address": placements[0].node.address,
            "port": grant.port,
        }
        pass_.order(placement.node, start)


def by_node(grant: Grant, bundles: list[int]) -> dict[Node, list[int]]:
    grouped: dict[Node, list[int]] = {}
    for number in bundles:
        if placement := grant.placements[number]:
            grouped.setdefault(placement.node, []).append(number)
    return grouped


def _start(cluster: Cluster, grant: Grant, placement: BundlePlacement) -> StartOrder:
    shape, workload = grant.shape, cluster.workloads[grant.workload]
    queue = grant.queue or cluster.quotas.queue_behind(shape.requirements["queue"])
    return {
        "order": "start",
        "grant": grant.id,
        "kind": shape.kind,
        "amounts": placement.bundle,
        "devices": placement.devices,
        "time_s": shape.requirements.get("time_s"),
        "grace_s": queue.spec["grace_s"] if queue else DEFAULT_GRACE_S,
        "tasks": [tasks_of(workload, [index for _, index in grant.tasks])],
    }


def tasks_of(workload: Workload, indexes: list[int]) -> Tasks:
    tasks: Tasks = {
        "workload": workload.id,
        "indexes": indexes,
        "attempt": workload.attempts_of(indexes[0]).attempts + 1,
        "program": orjson.loads(workload.program),
    }
    if workload.each:
        tasks["each"] = [workload.each[index] for index in indexes]
    if workload.client:
        tasks["client"] = workload.client
    return tasks
