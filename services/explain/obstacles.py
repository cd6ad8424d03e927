"""What stands between a workload and its start, in words and numbers. Every check is the cycle's own."""

from collections.abc import Iterator
from itertools import takewhile

from ...events.values.amounts import format_amounts
from ...events.values.durations import format_duration
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import room_of
from ...projections.state.workloads import Grant, Queue, Shape, Workload
from ..admission.assess import assess
from ..admission.backfill import Reservation, Reservations, placements_clear_of
from ..admission.hypothetical import WithoutGrants
from ..cycle.head_order import Head, in_order
from ..lifecycle.groups import placement_in_group, usable_bundles
from ..placement.place import request_for_lost_bundles
from .counterfactual import assess_without, is_throttled
from .findings import Obstacle, holders_of, listed
from .shortages import no_room, room_lacking, shortages


def obstacles(cluster: Cluster, workload: Workload) -> list[Obstacle]:
    """All that keeps its next task from starting."""
    shape = workload.shape
    if not workload.waiting_tasks:
        return [each for grant in (workload.grants or {}).values() for each in _of_grant(cluster, grant)][:1]
    found = list(_of_workload(cluster, workload))
    if "group" in shape.requirements:
        found += _in_group(cluster, shape)
    else:
        found += _in_queue(cluster, workload)
    return found or [{"reason": "order", "text": "It fits, and is yet to be tried.", "wakes": "the next pass"}]


def _in_queue(cluster: Cluster, workload: Workload) -> Iterator[Obstacle]:
    shape = workload.shape
    if stopped := queue_trouble(cluster, shape):
        yield {"reason": "held", "text": stopped, "wakes": "a change of the queue"}
    if queue := cluster.quotas.queue_behind(shape.requirements["queue"]):
        lacks = shortages(cluster, queue, workload)
        yield from lacks
        if ahead := _behind(cluster, queue, workload) or _held_back(cluster, queue, workload, lacks):
            yield ahead
    else:
        yield from room_lacking(cluster, shape, {})


def queue_trouble(cluster: Cluster, shape: Shape) -> str | None:
    name = shape.requirements["queue"]
    if (local := cluster.quotas.local_queues.get(name)) and local["stop"] != "None":
        return f"The local queue {name} has the stop policy {local['stop']}."
    if shape.queue is None:
        return f"The queue {local['queue'] if local else name} doesn't exist."
    return f"The queue {shape.queue.name} {shape.queue.inactive}." if shape.queue.inactive else None


def _of_workload(cluster: Cluster, workload: Workload) -> Iterator[Obstacle]:
    if workload.on_hold:
        yield {"reason": "held", "text": "It is on hold.", "wakes": f"`cohortq release {workload.id}`"}
    if workload.blockers:
        before = [each for each in cluster.workloads.values() if each.dependants and workload.id in each.dependants]
        text = f"It runs after {listed(each.label for each in before)}."
        yield {"reason": "dependency", "text": text, "wakes": "their success", "workloads": [w.id for w in before]}
    if is_throttled(workload):
        text = f"It runs at most {workload.throttle} tasks at once."
        yield {"reason": "held", "text": text, "wakes": "the end of one of its tasks", "workloads": [workload.id]}


def _of_grant(cluster: Cluster, grant: Grant) -> Iterator[Obstacle]:
    if grant.stopped:
        return
    if grant.id in cluster.incomplete_groups:
        lost = no_room(cluster, request_for_lost_bundles(cluster, grant))
        yield {**lost, "text": f"It lost {len(grant.lost_bundles())} of its bundles. {lost['text']}"}
    elif grant.awaiting_exit:
        text = "It is admitted, and waits for stopped work to exit."
        yield {"reason": "nodes", "text": text, "wakes": "that exit, within its grace period"}
    elif grant.shape.two_phase and grant.bundles_in("placed"):
        yield {"reason": "nodes", "text": "It is admitted, and its nodes are preparing.", "wakes": "their answers"}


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
    elif placement_in_group(cluster, shape) is None:
        members = (cluster.workloads[member] for member in group.members or ())
        grants = (grant for member in members for grant in (member.grants or {}).values())
        inside = [grant for grant in grants if any(each and each.in_bundle in usable for each in grant.placements)]
        yield {
            "reason": "group",
            "text": f"It needs {format_amounts(shape.request)} free in {which} of {group.label}.",
            "wakes": "the end of work in that group",
            "holders": holders_of(cluster, inside, list(shape.request)),
        }


def _behind(cluster: Cluster, queue: Queue, workload: Workload) -> Obstacle | None:
    if queue.spec["strategy"] != "StrictFIFO":
        return None
    ahead = [cluster.workloads[group.workload] for group in cluster.incomplete_groups.values() if group.queue is queue]
    if queue.line and queue.line.first_key() < _position_of(workload):
        ahead.append(queue.line.first().waiting.first())
    if not ahead:
        return None
    return _after(ahead, f"It is behind {listed(each.label for each in ahead)} in {queue.name}, which is StrictFIFO.")


def _held_back(cluster: Cluster, queue: Queue, workload: Workload, lacks: list[Obstacle]) -> Obstacle | None:
    """For whom it would be kept waiting even with the quota that it lacks. New room may change any reservation."""
    shape = workload.shape
    if not all("resource" in each for each in lacks):
        return None
    with assess_without(cluster, queue, workload, lacks) as fits:
        if fits is None or shape.queue is None:
            return None
        first = queue.reserver.queue_position if queue.reserver else None
        passing = queue.reserver is not shape and first is not None and first < _position_of(workload)
        with WithoutGrants(fits.victims):
            binding = Reservations(cluster, cluster.now).binding(shape, passing, bool(fits.victims))
            way = placements_clear_of(
                cluster, shape, fits, [each for each in binding if each.alternatives and not each.fits_now]
            )
            if isinstance(way, Reservation):
                return _reserved(cluster, way)
        if lacks or not (shape.waiting and shape.parking and shape.parking.reason == "order"):
            return None
        ahead = _strict_heads_before(cluster, Head(queue, shape, _position_of(workload), 0, fits))
    if not (ahead or workload.turn):
        return None
    labels = listed(each.label for each in ahead) or "work that goes first"
    return _after(ahead, f"The quota that it needs is kept for {labels}.")


def _strict_heads_before(cluster: Cluster, ours: Head) -> list[Workload]:
    heads = [ours]
    for queue in ours.queue.tree.strict_queues:
        if queue.line and not queue.inactive and queue is not ours.queue:
            shape = queue.line.first()
            heads.append(Head(queue, shape, queue.line.first_key(), 0, assess(cluster, queue, shape)))
    before = takewhile(lambda head: head is not ours, in_order(heads, cluster.quotas.fair_sharing))
    return [head.shape.waiting.first() for head in before if head.verdict.choice]


def _after(ahead: list[Workload], text: str) -> Obstacle:
    return {"reason": "order", "text": text, "wakes": "that job's start or end", "workloads": [w.id for w in ahead]}


def _position_of(workload: Workload) -> tuple[int, int]:
    return -workload.shape.priority, workload.submitted


def _reserved(cluster: Cluster, reservation: Reservation) -> Obstacle:
    holder = f"{reservation.workload.label} of {reservation.queue.name}"
    if reservation.start is None:
        waited = format_duration(cluster.now - reservation.since)
        text = f"What frees up is held for {holder}, which has waited {waited}."
    else:
        due = format_duration(reservation.start.time - cluster.now)
        text = f"It could delay {holder}, which is reserved a start in {due}. With a --time below that, it would pass."
    return _after([reservation.workload], text)
