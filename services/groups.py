"""Placement groups: the work inside them, and bundles that were lost."""

from heapq import heapify, heappop, heapreplace

from ..events import log
from ..projections.cluster import Cluster
from ..projections.workloads import Grant, Parking, Place, Shape
from .backfill import ask_for_lost_bundles
from .constraints import unmatched_key
from .devices import pick_devices
from .endings import abandon, return_bundles, stop, work_in
from .launch import admit, launch, must_wait
from .parking import park
from .passes import ADMISSIONS_IN_PASS, Pass
from .placement import could_ever_place, place
from .suppose import Lifted

WAITS_FOR_ITS_GROUP = Parking("group", ("group",))


def fill_groups(step: Pass, shapes: list[Shape]) -> None:
    """Start the work that its bundles have room for: by priority and age, and what fits passes what doesn't."""
    line = [(shape.rank, shape) for shape in shapes if shape.rank]
    heapify(line)
    while line and step.admissions < ADMISSIONS_IN_PASS:
        shape = line[0][1]
        step.cause = step.agenda.awake[shape]
        if spot := spot_in_group(step.cluster, shape):
            admit(step, shape, {}, [spot])
        else:
            park(step, shape, WAITS_FOR_ITS_GROUP)
        if spot and shape.rank:
            heapreplace(line, (shape.rank, shape))
        else:
            heappop(line)


def usable_bundles(cluster: Cluster, shape: Shape) -> dict[int, Place]:
    """The committed bundles that a shape may run in."""
    group = cluster.workloads[shape.needs["group"]].own_grant()
    if group is None:
        return {}
    numbers = [shape.needs["bundle"]] if "bundle" in shape.needs else range(len(group.places))
    selector = shape.needs.get("selector", {})
    return {
        number: place
        for number in numbers
        if (place := group.places[number])
        and place.phase == "committed"
        and "node" not in place.node.cordons  # It is stopping, or can't start anything.
        and unmatched_key(selector, place.node.labels) is None
    }


def spot_in_group(cluster: Cluster, shape: Shape) -> log.Spot | None:
    (request,) = shape.bundles
    usable = usable_bundles(cluster, shape)
    fitting = [number for number, place in usable.items() if place.inside and place.inside.fits(request)]
    if not fitting:
        return None
    number = min(fitting, key=lambda number: len(usable[number].node.grants))
    spot: log.Spot = {"node": usable[number].node.name, "bundle": number}
    if (inside := usable[number].inside) and (devices := pick_devices(inside, request)):
        spot["devices"] = devices
    return spot


def give_up_bundles(step: Pass, grant: Grant, bundles: list[int], reason: str) -> None:
    """Return these bundles, and all that aren't committed. A group that was ready keeps its quota and the rest."""
    if grant.broken_at is None and not grant.bundles_in("committed"):
        abandon(step, grant, reason)
        return
    for member in work_in(step.cluster, grant, bundles):
        stop(step, member, "returned")
    return_bundles(step, grant, sorted({*bundles, *grant.bundles_in("placed", "prepared")}), reason)


def mend_groups(step: Pass) -> None:
    """Place lost bundles again, the older group's first."""
    cluster, triggers = step.cluster, step.triggers
    causes = [*triggers.room_freed.values(), *triggers.node_changed.values(), *triggers.quotas_changed.values()]
    if not (cluster.broken and causes):
        return
    step.cause = min(causes)
    broken = sorted(cluster.broken.values(), key=lambda grant: int(grant.workload))
    for age, grant in enumerate(broken):
        if not _mend(step, grant) and (blockers := _deadlocked_with(cluster, grant, broken[age + 1 :])):
            for blocker in blockers:
                reason = f"The older group {cluster.workloads[grant.workload].label} needs its bundles."
                give_up_bundles(step, blocker, blocker.bundles_in("committed"), reason)
            _mend(step, grant)


def _mend(step: Pass, grant: Grant) -> bool:
    sites = place(step.cluster, ask_for_lost_bundles(step.cluster, grant))
    if sites is None:
        return False
    event: log.BundlesPlaced = {
        "type": "bundle.placed",
        "grant": grant.id,
        "workload": grant.workload,
        "bundles": grant.lost_bundles(),
        "spots": [site.spot() for site in sites],
    }
    if must_wait(step.cluster, None, event["spots"]):
        event["held"] = True
    step.record(event)
    if grant.queue:
        step.triggers.order_changed.setdefault(grant.queue, step.cause)
    if not grant.held:
        launch(step, grant)
    return True


def _deadlocked_with(cluster: Cluster, grant: Grant, younger: list[Grant]) -> list[Grant]:
    """The fewest younger groups that hold what this one needs, and themselves need what half-placed groups hold."""

    def mendable(group: Grant) -> bool:
        return place(cluster, ask_for_lost_bundles(cluster, group)) is not None

    def stuck(group: Grant) -> bool:
        if mendable(group):
            return False
        with Lifted(other for other in cluster.broken.values() if other is not group):
            return mendable(group)

    younger = [group for group in younger if any(group.places)]
    if not younger or not could_ever_place(cluster, ask_for_lost_bundles(cluster, grant)):
        return []
    with Lifted(younger):
        if not mendable(grant):
            return []
    with Lifted(list(filter(stuck, reversed(younger)))) as gone:
        return gone.spare(lambda: mendable(grant)) if mendable(grant) else []
