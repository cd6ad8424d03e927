"""From an admission to the orders that start it."""

import orjson

from ..events import log
from ..events.orders import Prepare, Start, Tasks
from ..events.quotas import DEFAULT_GRACE_S
from ..projections.cluster import Cluster
from ..projections.nodes import Node
from ..projections.quotas import Queue
from ..projections.workloads import Grant, Place, Shape, Workload
from .passes import Pass
from .suppose import Lifted


def admit(step: Pass, shape: Shape, flavors: dict[str, str], spots: list[log.Spot], borrows: bool = False) -> None:
    """Grant the first task of a shape."""
    cluster, workload, queue = step.cluster, shape.waiting.first(), shape.queue
    index = workload.todo.first()
    event: log.WorkloadAdmitted = {
        "type": "workload.admitted",
        "workload": workload.id,
        "index": index,
        "attempt": workload.past(index).attempts + 1,
        "queue": queue.name if queue else shape.needs["queue"],
        "flavors": flavors,
        "spots": spots,
    }
    if borrows:
        event["borrows"] = True
    if must_wait(cluster, queue, spots):
        event["held"] = True
    grant = cluster.grants[step.record(event)["seq"]]
    step.admissions += 1
    if queue:
        step.triggers.admitted.setdefault(queue, step.cause)
    if not grant.held:
        launch(step, grant)


def must_wait(cluster: Cluster, queue: Queue | None, spots: list[log.Spot]) -> bool:
    """Whether stopped work may still be using the quota or the nodes."""
    if not cluster.leaving:
        return False
    if any(cluster.nodes.by_name[spot["node"]].vacating for spot in spots):
        return True
    return bool(queue and queue.group_of and any(member.leaving for member in queue.tree.queues))


def clear_held(step: Pass) -> None:
    """Launch the held grants that fit beside what really runs: the stopped that are still there, and not the held."""
    cluster = step.cluster
    if not cluster.held:
        return
    held, cleared = sorted(cluster.held.values(), key=lambda grant: grant.id), []
    for grant in cluster.leaving.values():
        grant.occupy()
    with Lifted(held) as unstarted:
        for grant in held:
            if _really_fits(grant):
                unstarted.put_back(grant)
                cleared.append(grant)
    for grant in cluster.leaving.values():
        grant.occupy(-1)
    for grant in cleared:
        step.record({"type": "grant.cleared", "grant": grant.id, "workload": grant.workload})
        launch(step, grant)


def _really_fits(grant: Grant) -> bool:
    queue = grant.queue
    if queue and not queue.fits(queue.limited(grant.charge)) and any(each.leaving for each in queue.tree.queues):
        return False
    places = [place for place in grant.places if place and place.node.vacating]
    rooms = {place.room: place.room.copy() for place in places}
    for place in places:
        if not rooms[place.room].fits_on(place.bundle, place.devices):
            return False
        rooms[place.room].take(place.bundle, place.devices)
    return True


def launch(step: Pass, grant: Grant) -> None:
    if grant.shape.two_phase:
        for node, bundles in by_node(grant, grant.bundles_in("placed")).items():
            prepare: Prepare = {"order": "prepare", "grant": grant.id, "bundles": bundles}
            if grant.shape.kind != "group" and 0 in bundles:
                prepare["port"] = True
            step.order(node, prepare)
    elif grant.shape.on_nodes:
        (place,) = filter(None, grant.places)
        step.starts[grant] = _start(step.cluster, grant, place)
        step.order(place.node, step.starts[grant])
    else:
        indexes = grant.indexes_by_workload()[grant.workload]
        step.record({"type": "task.started", "grant": grant.id, "workload": grant.workload, "indexes": indexes})


def commit(step: Pass, grant: Grant) -> None:
    """The second phase, once every node has prepared."""
    bundles = grant.bundles_in("prepared")
    step.record({"type": "bundle.committed", "grant": grant.id, "workload": grant.workload, "bundles": bundles})
    if grant.shape.kind == "group":
        step.triggers.bundle_freed.setdefault(grant.workload, step.cause)
        for node, numbers in by_node(grant, bundles).items():
            step.order(node, {"order": "commit", "grant": grant.id, "bundles": numbers})
        return
    places = list(filter(None, grant.places))
    for rank, place in enumerate(places):
        start = _start(step.cluster, grant, place)
        start["gang"] = {"rank": rank, "size": len(places), "address": places[0].node.address, "port": grant.port}
        step.order(place.node, start)


def by_node(grant: Grant, bundles: list[int]) -> dict[Node, list[int]]:
    grouped: dict[Node, list[int]] = {}
    for number in bundles:
        if place := grant.places[number]:
            grouped.setdefault(place.node, []).append(number)
    return grouped


def _start(cluster: Cluster, grant: Grant, place: Place) -> Start:
    shape, workload = grant.shape, cluster.workloads[grant.workload]
    queue = grant.queue or cluster.quotas.queue_behind(shape.needs["queue"])
    return {
        "order": "start",
        "grant": grant.id,
        "kind": shape.kind,
        "amounts": place.bundle,
        "devices": place.devices,
        "time_s": shape.needs.get("time_s"),
        "grace_s": queue.spec["grace_s"] if queue else DEFAULT_GRACE_S,
        "tasks": [tasks_of(workload, [index for _, index in grant.tasks])],
    }


def tasks_of(workload: Workload, indexes: list[int]) -> Tasks:
    tasks: Tasks = {
        "workload": workload.id,
        "indexes": indexes,
        "attempt": workload.past(indexes[0]).attempts + 1,
        "program": orjson.loads(workload.program),
    }
    if workload.each:
        tasks["each"] = [workload.each[index] for index in indexes]
    if workload.client:
        tasks["client"] = workload.client
    return tasks
