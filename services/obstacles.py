"""What stands between a workload and its start, in words and numbers. Every check is the cycle's own."""

from collections.abc import Iterator

from ..events.amounts import format_amounts
from ..events.durations import format_duration
from ..projections.cluster import Cluster
from ..projections.quotas import Queue
from ..projections.workloads import Grant, Shape, Workload
from .assess import Fits, assess
from .backfill import Reservation, Reservations, ask_for_lost_bundles, way_past
from .groups import usable_bundles
from .obstacle import Obstacle, holders_of, listed
from .shortages import no_room, shortages


def obstacles(cluster: Cluster, workload: Workload) -> list[Obstacle]:
    """All that keeps its next task from starting."""
    shape = workload.shape
    if not workload.waiting_tasks:
        return [each for grant in (workload.grants or {}).values() for each in _of_grant(cluster, grant)][:1]
    found = list(_of_workload(cluster, workload))
    if "group" in shape.needs:
        return found + list(_in_group(cluster, shape))
    if stopped := queue_trouble(cluster, shape):
        found.append({"reason": "held", "text": stopped, "wakes": "a change of the queue"})
    if queue := cluster.quotas.queue_behind(shape.needs["queue"]):
        lacks = shortages(cluster, queue, shape)
        found += lacks + list(_order(cluster, queue, workload, fits=not lacks))
    return found


def queue_trouble(cluster: Cluster, shape: Shape) -> str | None:
    name = shape.needs["queue"]
    if (local := cluster.quotas.local_queues.get(name)) and local["stop"] != "None":
        return f"The local queue {name} has the stop policy {local['stop']}."
    if shape.queue is None:
        return f"The queue {local['queue'] if local else name} doesn't exist."
    return f"The queue {shape.queue.name} {shape.queue.inactive}." if shape.queue.inactive else None


def _of_workload(cluster: Cluster, workload: Workload) -> Iterator[Obstacle]:
    if workload.held:
        yield {"reason": "held", "text": "It is on hold.", "wakes": f"`cohortq release {workload.id}`"}
    if workload.blockers:
        before = [each for each in cluster.workloads.values() if each.dependants and workload.id in each.dependants]
        text = f"It runs after {listed(each.label for each in before)}."
        yield {"reason": "dependency", "text": text, "wakes": "their success", "workloads": [w.id for w in before]}
    if workload.throttle and workload.granted >= workload.throttle:
        text = f"It runs at most {workload.throttle} tasks at once."
        yield {"reason": "held", "text": text, "wakes": "the end of one of its tasks", "workloads": [workload.id]}


def _of_grant(cluster: Cluster, grant: Grant) -> Iterator[Obstacle]:
    if grant.stopped:
        return
    if grant.id in cluster.broken:
        lost = no_room(cluster, ask_for_lost_bundles(cluster, grant))
        yield {**lost, "text": f"It lost {len(grant.lost_bundles())} of its bundles. {lost['text']}"}
    elif grant.held:
        text = "It is admitted, and waits for stopped work to exit."
        yield {"reason": "nodes", "text": text, "wakes": "that exit, within its grace period"}
    elif grant.shape.two_phase and grant.bundles_in("placed"):
        yield {"reason": "nodes", "text": "It is admitted, and its nodes are preparing.", "wakes": "their answers"}


def _in_group(cluster: Cluster, shape: Shape) -> Iterator[Obstacle]:
    group, usable = cluster.workloads[shape.needs["group"]], usable_bundles(cluster, shape)
    which = f"bundle {shape.needs['bundle']}" if "bundle" in shape.needs else "a bundle"
    if not usable:
        text = f"It waits for {which} of {group.label} to be placed where it can run."
        yield {"reason": "group", "text": text, "wakes": "the group's commit", "workloads": [group.id]}
    elif not any(each.inside and each.inside.fits(shape.request) for each in usable.values()):
        members = (cluster.workloads[member] for member in group.members or ())
        grants = (grant for member in members for grant in (member.grants or {}).values())
        inside = [grant for grant in grants if any(each and each.in_bundle in usable for each in grant.places)]
        yield {
            "reason": "group",
            "text": f"It needs {format_amounts(shape.request)} free in {which} of {group.label}.",
            "wakes": "the end of work in that group",
            "holders": holders_of(cluster, inside, list(shape.request)),
        }


def _order(cluster: Cluster, queue: Queue, workload: Workload, fits: bool) -> Iterator[Obstacle]:
    shape = workload.shape
    if queue.spec["strategy"] == "StrictFIFO":
        broken = [cluster.workloads[group.workload] for group in cluster.broken.values() if group.queue is queue]
        first = queue.line.first() if queue.line else None
        ahead = [first.waiting.first()] if first and first.rank and first.rank < _rank(workload) else []
        if ahead := broken + ahead:
            text = f"It is behind {ahead[0].label} in {queue.name}, which is StrictFIFO."
            yield {"reason": "order", "text": text, "wakes": "that job's start or end", "workloads": [ahead[0].id]}
            return
    if not (fits and shape.waiting and shape.parking and shape.parking.reason == "order"):
        return
    if isinstance(verdict := assess(cluster, queue, shape), Fits):
        binding = Reservations(cluster, cluster.now).binding(shape, queue.reserver is not shape, preempting=False)
        way = way_past(cluster, shape, verdict, [each for each in binding if each.ways and not each.fits_now])
        if isinstance(way, Reservation):
            yield _reserved(cluster, way)
            return
    heads = [each.line.first().waiting.first() for each in queue.tree.strict_queues if each.line and each is not queue]
    text = f"The quota that it needs is kept for {listed(each.label for each in heads) or 'work that goes first'}."
    yield {"reason": "order", "text": text, "wakes": "that job's start or end", "workloads": [w.id for w in heads]}


def _rank(workload: Workload) -> tuple[int, int]:
    return -workload.shape.priority, workload.submitted


def _reserved(cluster: Cluster, reservation: Reservation) -> Obstacle:
    holder = f"{reservation.workload.label} of {reservation.queue.name}"
    if reservation.start is None:
        waited = format_duration(cluster.now - reservation.since)
        text = f"What frees up is held for {holder}, which has waited {waited}."
    else:
        due = format_duration(reservation.start.time - cluster.now)
        text = f"It could delay {holder}, which is reserved a start in {due}. With a --time below that, it would pass."
    return {"reason": "order", "text": text, "wakes": "that job's start or end", "workloads": [reservation.workload.id]}
