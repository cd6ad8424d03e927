"""What stands between a workload and its start, in words and numbers. The checks are the cycle's own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import assert_never

from ...events.values.amounts import format_amounts
from ...projections.state.cluster import Cluster
from ...projections.state.keyed_heap import KeyedHeap
from ...projections.state.nodes import room_of
from ...projections.state.waits import REASON_OF, OwnWait, awaited_texts, begin_text, own_waits, unmet_dependencies
from ...projections.state.workloads import Queue, Shape, Workload
from ..admission.assess import assess
from ..admission.backfill import Reservation, Reservations
from ..admission.hypothetical import Hypothesis
from ..cycle.head_order import Head
from ..cycle.turns import HeldBack, Outrun, incomplete_groups_ahead, take_turns
from ..lifecycle.groups import bundles_with_room, placement_in_group, usable_bundles
from ..placement.place import request_for_lost_bundles
from .counterfactual import assess_without
from .findings import Obstacle, behind, holders_of, listed
from .outages import outage_in_group
from .reservations import reservation_obstacle
from .shortages import NO_SLOT, no_room, room_lacking, shortages
from .user_limits import user_limit_obstacle


def obstacles(cluster: Cluster, workload: Workload) -> Iterator[Obstacle]:
    """All that keeps its next task from starting."""
    for wait in own_waits(workload):
        yield _own(cluster, workload, wait)
    if workload.waiting_tasks:
        in_group = "group" in workload.shape.requirements
        yield from _in_group(cluster, workload.shape) if in_group else _in_queue(cluster, workload)


def _in_queue(cluster: Cluster, workload: Workload) -> Iterator[Obstacle]:
    shape = workload.shape
    if stopped := queue_trouble(cluster, shape):
        yield {"reason": "held", "text": stopped, "wakes": "a change of the queue"}
    if queue := cluster.quotas.queue_behind(shape.requirements["queue"]):
        limit = user_limit_obstacle(cluster, queue, shape)
        if limit and ("never" in limit or not workload.is_throttled):  # Or the end of one of its tasks lifts both.
            yield limit
        lacks = shortages(cluster, queue, workload)
        yield from lacks
        if ahead := _behind_strict_head(cluster, queue, workload) or _held_back(cluster, queue, workload, lacks):
            yield ahead
    else:
        yield from room_lacking(cluster, shape, {})


def queue_trouble(cluster: Cluster, shape: Shape) -> str | None:
    """Why its queue admits nothing, if that is so."""
    name = shape.requirements["queue"]
    if (local := cluster.quotas.local_queues.get(name)) and local["stop"] != "None":
        return f"The local queue {name} has the stop policy {local['stop']}."
    if shape.queue is None:
        return f"The queue {local['queue'] if local else name} doesn't exist."
    return f"The queue {shape.queue.name} {shape.queue.inactive}." if shape.queue.inactive else None


def _own(cluster: Cluster, workload: Workload, wait: OwnWait) -> Obstacle:
    reason = REASON_OF[wait]
    match wait:
        case "hold":
            text = (
                "An admin holds it, and only an admin can release it." if workload.held_by_admin else "It is on hold."
            )
            return {"reason": reason, "text": text, "wakes": f"`cohortq release {workload.id}`"}
        case "dependency":
            return dependency_obstacle(cluster, workload)
        case "begin":
            return {"reason": reason, "text": begin_text(workload), "wakes": "that time"}
        case "throttle":
            text = f"It runs at most {workload.throttle} task{'s' * (workload.throttle != 1)} at once."
            return {"reason": reason, "text": text, "wakes": "the end of one of its tasks", "workloads": [workload.id]}
        case "exit_of_others":
            text = "It is admitted, and waits for stopped work to exit."
            return {"reason": reason, "text": text, "wakes": "that exit, within its grace period"}
        case "lost_bundles":
            grant = workload.own_grant()
            assert grant
            lost = no_room(cluster, grant.shape, request_for_lost_bundles(cluster, grant))
            return {**lost, "text": f"It lost {len(grant.lost_bundles())} of its bundles. {lost['text']}"}
        case _:
            assert_never(wait)


def dependency_obstacle(cluster: Cluster, workload: Workload, index: int | None = None) -> Obstacle:
    """The unmet dependencies of a workload, or of one task of it."""
    unmet = list(unmet_dependencies(workload, index))
    return {
        "reason": "dependency",
        "text": f"It runs after {listed(dict.fromkeys(awaited_texts(cluster, workload, index)))}.",
        "wakes": f"the {'start or end' if any(each.until == 'started' for each in unmet) else 'end'} of that work",
        "workloads": list(dict.fromkeys(each.awaited for each in unmet)),
    }


def _in_group(cluster: Cluster, shape: Shape) -> Iterator[Obstacle]:
    group = cluster.workloads[shape.requirements["group"]]
    usable = {
        number: placement
        for number, placement in usable_bundles(cluster, shape).items()
        if room_of(placement.bundle).fits(shape.request)
    }
    which = f"bundle {shape.requirements['bundle']}" if "bundle" in shape.requirements else "a bundle"
    if not usable:
        selector, grant = shape.requirements.get("selector", {}), group.own_grant()
        labels = listed(f"{key}={'|'.join(values)}" for key, values in selector.items())
        where = f"on a node with {labels}" if labels else "where it can run"
        whole = grant and len(grant.bundles_in("committed")) == len(grant.placements)
        yield {
            "reason": "group",
            "text": f"It waits for {which} of {group.label} to be placed {where}.",
            "wakes": "a change of the group's nodes" if whole else "the group's commit",
            "workloads": [group.id],
            "selector": selector,
        }
    elif text := outage_in_group(cluster, shape):
        yield {"reason": "group", "text": text, "wakes": "that node's return to service"}
    elif bundles_with_room(cluster, shape):
        if placement_in_group(cluster, shape) is None:
            yield {"reason": "group", "text": NO_SLOT, "wakes": "the end of a task on one of the group's nodes"}
    else:
        members = (cluster.workloads[member] for member in group.members or ())
        grants = (grant for member in members for grant in (member.grants or {}).values())
        inside = [grant for grant in grants if any(each and each.in_bundle in usable for each in grant.placements)]
        yield {
            "reason": "group",
            "text": f"It needs {format_amounts(shape.request)} free in {which} of {group.label}.",
            "wakes": "the end of work in that group",
            "holders": holders_of(cluster, inside, list(shape.request)),
        }


def _behind_strict_head(cluster: Cluster, queue: Queue, workload: Workload) -> Obstacle | None:
    """In StrictFIFO, the work that must start before it can have a turn."""
    if queue.spec["strategy"] != "StrictFIFO":
        return None
    ahead = incomplete_groups_ahead(cluster, queue)
    if queue.line and queue.line.first_key() < _position_of(workload):
        ahead.append(queue.line.first().waiting.first())
    if not ahead:
        return None
    return behind(ahead, f"It is behind {listed(each.label for each in ahead)} in {queue.name}, which is StrictFIFO.")


def _held_back(cluster: Cluster, queue: Queue, workload: Workload, lacks: list[Obstacle]) -> Obstacle | None:
    """The work that would go before it even if it had enough quota, found by a trial cycle that logs nothing."""
    shape, position = workload.shape, _position_of(workload)
    if shape.queue is None or not all("resource" in each for each in lacks):
        return None  # New room could change any reservation, so while it lacks room, none can be named.
    is_passing = _is_passing(cluster, queue, workload)  # Users' order depends on the quotas, as they really are.
    with Hypothesis(cluster) as suppose:
        if not (fits := assess_without(suppose, queue, workload, lacks)):
            return None
        heads = [ours := Head(queue, shape, position, 0, fits, is_passing)]
        for rival in (
            queue.tree.strict_queues if not lacks and shape.parking and shape.parking.reason == "order" else ()
        ):
            if rival.line and not rival.inactive and rival is not queue:
                its_shape = rival.line.first()
                heads.append(Head(rival, its_shape, rival.line.first_key(), 0, assess(cluster, rival, its_shape)))
        turns = take_turns(heads, suppose, Reservations(cluster, cluster.now), awake=())
        match next(verdict for head, verdict in turns if head is ours):
            case HeldBack(reservation=Reservation() as reservation):
                return reservation_obstacle(cluster, reservation, workload)
            case Outrun(quota_kept_for=[_, *_] as blocked):
                ahead = [each.waiting.first() for each in blocked]
                return behind(ahead, f"The quota that it needs is kept for {listed(each.label for each in ahead)}.")
    return None


def _is_passing(cluster: Cluster, queue: Queue, workload: Workload) -> bool:
    """Whether the shape with its queue's reservation goes before it."""
    reserver = queue.reserver
    if reserver is None or reserver.queue_position is None or reserver is workload.shape:
        return False
    if not queue.takes_turns:
        return reserver.queue_position < _position_of(workload)
    order, in_line = cluster.turn_order(queue), replace(workload.shape, waiting=KeyedHeap())
    in_line.waiting.put(workload.submitted, workload)
    in_line.queue_position = _position_of(workload)
    return order.key(reserver) < order.key(in_line)


def _position_of(workload: Workload) -> tuple[int, int]:
    return -workload.shape.priority, workload.submitted
