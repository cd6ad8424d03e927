"""From an admission to the orders that start it."""

import orjson

from ...events import log
from ...events.ids import GrantId, WorkloadId
from ...events.orders import PrepareOrder, StartOrder, Tasks
from ...events.quota_specs import DEFAULT_GRACE_S
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import BundlePlacement, Grant, Queue, Shape, Workload
from ..admission.hypothetical import Hypothesis
from ..passes.current import Decider, Pass
from .patience import patience_bounds


def admit(
    decider: Decider,
    shape: Shape,
    flavors: dict[str, str],
    spots: list[log.LoggedPlacement],
    borrows: bool = False,
    passes: dict[WorkloadId, float] | None = None,
    cpu_loans: list[log.CpuLoan] | None = None,
) -> None:
    """Give quota and room to the first task in a shape's line, and launch it unless stopped work is in its way."""
    cluster, workload, queue = decider.cluster, shape.waiting.first(), shape.queue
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
    if passes:
        event["passes"] = passes
    if cpu_loans:
        event["cpu_loans"] = cpu_loans
    if must_await_exit(cluster, queue, spots):
        event["held"] = True
    decider.decide(event)
    grant = cluster.grants[GrantId(cluster.seq)]
    decider.pass_.admissions += 1
    decider.pass_.has_moved_work = True
    cluster.meter.work += 20 + len(spots) * (4 + len(shape.request) // 2)
    if queue:
        decider.pass_.triggers.admitted.setdefault(queue, decider.cause)
    if not grant.awaiting_exit:
        launch(decider, grant)


def must_await_exit(cluster: Cluster, queue: Queue | None, spots: list[log.LoggedPlacement]) -> bool:
    """Whether a new grant must wait to be launched, as stopped work may still be using its quota or its nodes."""
    if not cluster.exiting:
        return False
    if any(cluster.nodes.by_name[spot["node"]].exiting for spot in spots):
        return True
    return bool(queue and queue.group_of and any(member.exiting for member in queue.tree.queues))


def launch_those_that_waited(decider: Decider) -> None:
    """Launch each grant that awaits others' exits, if it now fits beside the processes that are really there."""
    cluster = decider.cluster
    if not cluster.awaiting_exit:
        return
    waiting, cleared = sorted(cluster.awaiting_exit.values(), key=lambda grant: grant.id), []
    with Hypothesis(cluster) as suppose:
        suppose.add(cluster.exiting.values())
        suppose.remove(waiting)
        for grant in waiting:
            if _really_fits(grant):
                suppose.restore(grant)
                cleared.append(grant)
    for grant in cleared:
        if decider.pass_.order_bytes_left <= 0:
            decider.pass_.has_unlaunched = True
            break
        decider.pass_.has_moved_work = True
        decider.decide({"type": "grant.cleared", "grant": grant.id, "workload": grant.workload})
        if grant.queue and cluster.waiting.held_back.queues:  # Its time counts from now, which moves reserved starts.
            decider.pass_.triggers.order_changed.setdefault(grant.queue, decider.cause)
        launch(decider, grant)


def _really_fits(grant: Grant) -> bool:
    """Whether a grant fits the books as they are supposed now. Only queues and nodes with exiting work are checked."""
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


def launch(decider: Decider, grant: Grant) -> None:
    """Order a grant's nodes to prepare or start it. External work has no node, and counts as started at once."""
    if grant.shape.two_phase:
        for node, bundles in by_node(grant, grant.bundles_in("placed")).items():
            prepare: PrepareOrder = {"order": "prepare", "grant": grant.id, "bundles": bundles}
            if grant.shape.kind != "group" and 0 in bundles:
                prepare["port"] = True
                if _is_loopback(node.address) and (peer := _address_of_another_machine(grant)):
                    prepare["peer"] = peer
            decider.pass_.order(node, prepare)
    elif grant.shape.on_nodes:
        (placement,) = filter(None, grant.placements)
        decider.pass_.starts[grant] = _start(decider.pass_, grant, placement)
        decider.pass_.order(placement.node, decider.pass_.starts[grant])
    else:
        indexes = grant.indexes_by_workload()[grant.workload]
        decider.decide({"type": "task.started", "grant": grant.id, "workload": grant.workload, "indexes": indexes})


def _address_of_another_machine(grant: Grant) -> str | None:
    addresses = (placement.node.address for placement in grant.placements if placement)
    return next((address for address in addresses if not _is_loopback(address)), None)


def _is_loopback(address: str) -> bool:
    """Whether other machines can't reach an address. A node has such a one if it joined a Redis on its own machine."""
    return address.startswith(("127.", "::ffff:127.")) or address in ("::1", "localhost")


def commit(decider: Decider, grant: Grant) -> None:
    """Once every node has prepared its bundles, make a group ready, or start a gang's ranks."""
    if grant.shape.kind != "group" and decider.pass_.has_spent():
        decider.pass_.uncommitted_gangs.append(grant.id)
        return
    decider.cluster.meter.work += 4 * len(grant.placements)
    bundles = grant.bundles_in("prepared")
    decider.decide({"type": "bundle.committed", "grant": grant.id, "workload": grant.workload, "bundles": bundles})
    if grant.shape.kind == "group":
        decider.pass_.triggers.bundle_freed.setdefault(grant.workload, decider.cause)
        for node, numbers in by_node(grant, bundles).items():
            decider.pass_.order(node, {"order": "commit", "grant": grant.id, "bundles": numbers})
        return
    placements = list(filter(None, grant.placements))
    for rank, placement in enumerate(placements):
        start = _start(decider.pass_, grant, placement)
        start["gang"] = {
            "rank": rank,
            "size": len(placements),
            "address": placements[0].node.address,
            "port": grant.port,
        }
        if rank == 0 and "batch" in start["tasks"][0]["program"]:
            start["gang"]["nodes"] = [each.node.name for each in placements]
        decider.pass_.order(placement.node, start)


def commit_postponed_gangs(decider: Decider) -> None:
    """Commit the gangs that a pass had no budget left for, unless they have lost a bundle or ended since."""
    pass_ = decider.pass_
    postponed, pass_.uncommitted_gangs = pass_.uncommitted_gangs, []
    for grant in filter(None, map(decider.cluster.grants.get, postponed)):
        if not grant.stopped:
            commit(decider, grant)
            pass_.has_moved_work = True


def by_node(grant: Grant, bundles: list[int]) -> dict[Node, list[int]]:
    """Those of a grant's bundles that are placed, by their node."""
    grouped: dict[Node, list[int]] = {}
    for number in bundles:
        if placement := grant.placements[number]:
            grouped.setdefault(placement.node, []).append(number)
    return grouped


def _start(pass_: Pass, grant: Grant, placement: BundlePlacement) -> StartOrder:
    cluster = pass_.cluster
    shape, workload = grant.shape, cluster.workloads[grant.workload]
    indexes = [index for _, index in grant.tasks]
    pass_.order_bytes += len(workload.program) + (line_bytes(workload, indexes[0]) if workload.each else 0)
    queue = grant.queue or cluster.quotas.queue_behind(shape.requirements["queue"])
    start: StartOrder = {
        "order": "start",
        "grant": grant.id,
        "kind": shape.kind,
        "queue": shape.requirements["queue"],
        "amounts": shape.bundles[0] if grant.borrowed else placement.bundle,
        "devices": placement.devices,
        "time_s": shape.requirements.get("time_s"),
        "grace_s": queue.spec["grace_s"] if queue else DEFAULT_GRACE_S,
        "patience_s": patience_bounds(cluster, workload),
        "tasks": [tasks_of(workload, indexes)],
    }
    if grant.borrowed:
        start["on_loan"] = True
    if "owner" in shape.requirements:
        start["owner"] = shape.requirements["owner"]
    return start


def line_bytes(workload: Workload, index: int) -> int:
    """What a task's line of `each` adds to an order."""
    return len(orjson.dumps(workload.each[index])) if workload.each else 0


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
