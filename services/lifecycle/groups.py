"""Placement groups: the work inside them, and bundles that were lost."""

from heapq import heapify, heappop, heapreplace
from math import inf

from ...events import log
from ...events.values.amounts import Amounts
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Room
from ...projections.state.parked import Parking
from ...projections.state.workloads import BundlePlacement, Grant, Shape
from ..admission.hypothetical import Hypothesis
from ..passes.current import Decider, Pass
from ..placement.constraints import unmatched_key
from ..placement.gpus import pick_devices
from ..placement.place import can_place, could_ever_place, place, request_for_lost_bundles
from .endings import abandon, return_bundles, stop, work_in
from .launch import admit, by_node, launch, must_await_exit
from .parking import park

WAITS_FOR_ITS_GROUP = Parking("group", ("group",))
WAITS_FOR_A_SLOT = Parking("group", ("group", "slot"))  # A bundle has room for it, on a node that can run no more.
_DEADLOCK_WORK = 100_000  # After this much, younger groups are checked for a deadlock only once older ones are whole.


def fill_groups(pass_: Pass, shapes: list[Shape]) -> None:
    """Start the work in groups that its bundles have room for, by priority and age, skipping what doesn't fit."""
    line = [(shape.queue_position, shape) for shape in shapes if shape.queue_position]
    heapify(line)
    while line and not pass_.is_full:
        shape = line[0][1]
        decider = pass_.because_of(pass_.agenda.awake[shape])
        if placed := placement_in_group(pass_.cluster, shape):
            admit(decider, shape, {}, [placed])
        else:
            park(decider, shape, WAITS_FOR_A_SLOT if bundles_with_room(pass_.cluster, shape) else WAITS_FOR_ITS_GROUP)
        if placed and shape.queue_position:
            heapreplace(line, (shape.queue_position, shape))
        else:
            heappop(line)
        pass_.turns += 1
    for _, shape in line:
        pass_.agenda.wake(shape, pass_.agenda.awake[shape])


def usable_bundles(cluster: Cluster, shape: Shape) -> dict[int, BundlePlacement]:
    """The committed bundles that a shape may run in."""
    group = cluster.workloads[shape.requirements["group"]].own_grant()
    if group is None:
        return {}
    numbers = [shape.requirements["bundle"]] if "bundle" in shape.requirements else range(len(group.placements))
    selector = shape.requirements.get("selector", {})
    cluster.meter.work += 5 + len(numbers) * (1 + len(selector) // 8)
    return {
        number: placement
        for number in numbers
        if (placement := group.placements[number])
        and placement.phase == "committed"
        and placement.node.silent_since is None
        and "node" not in placement.node.cordons  # It is stopping, or can't start anything.
        and unmatched_key(selector, placement.node.labels) is None
    }


def needed_until_in_group(cluster: Cluster, shape: Shape) -> float:
    """Until when work in a group needs its node, if it starts now. It ends with its group at the latest."""
    group = cluster.workloads[shape.requirements["group"]].own_grant()
    return min(cluster.now + shape.lead_s, inf if group is None or group.ends_at is None else group.ends_at)


def bundles_with_room(cluster: Cluster, shape: Shape) -> dict[int, BundlePlacement]:
    """The usable bundles that have room for a shape, and whose nodes' maintenance leaves it the time."""
    usable = list(usable_bundles(cluster, shape).items())
    if cluster.nodes.calendar.starts:
        needed_until = needed_until_in_group(cluster, shape)
        usable = [(number, each) for number, each in usable if not each.node.is_due_before(needed_until)]
    return {number: each for number, each in usable if each.inside and each.inside.fits(shape.request)}


def placement_in_group(cluster: Cluster, shape: Shape) -> log.LoggedPlacement | None:
    """The bundle with room whose node has a slot free and runs the least."""
    request, usable = shape.request, bundles_with_room(cluster, shape)
    fitting = [number for number, placement in usable.items() if placement.node.free_slots(shape.slot) > 0]
    if not fitting:
        return None
    number = min(fitting, key=lambda number: len(usable[number].node.grants))
    return _in_bundle(number, usable[number], request)


def placement_beside(cluster: Cluster, shape: Shape, room: Room) -> log.LoggedPlacement | None:
    """The bundle that has this room inside it, if the shape may run there, whatever the state of its node."""
    group = cluster.workloads[shape.requirements["group"]].own_grant()
    for number, placement in enumerate(group.placements if group else ()):
        if placement and placement.inside is room and shape.requirements.get("bundle", number) == number:
            is_allowed = unmatched_key(shape.requirements.get("selector", {}), placement.node.labels) is None
            return _in_bundle(number, placement, shape.request) if is_allowed else None
    return None


def _in_bundle(number: int, bundle: BundlePlacement, request: Amounts) -> log.LoggedPlacement:
    placed: log.LoggedPlacement = {"node": bundle.node.name, "bundle": number}
    if bundle.inside and (devices := pick_devices(bundle.inside, request)):
        placed["devices"] = devices
    return placed


def give_up_bundles(decider: Decider, grant: Grant, bundles: list[int], reason: str) -> None:
    """Return these bundles, and all that aren't committed. A group that was ready keeps its quota and the rest."""
    if grant.lost_bundle_at is None and not grant.bundles_in("committed"):
        abandon(decider, grant, reason)
        return
    for member in work_in(decider.cluster, grant, bundles):
        stop(decider, member, "returned")
    nodes = by_node(grant, bundles)
    for borrower in [decider.cluster.grants[each] for each in sorted(grant.lent_cpus or ())]:
        if borrower.placement.node in nodes:
            stop(decider, borrower, "lender_stopped")
    return_bundles(decider, grant, sorted({*bundles, *grant.bundles_in("placed", "prepared")}), reason)


def replace_lost_bundles(pass_: Pass) -> None:
    """Find new nodes for groups' lost bundles, if anything was freed. The older group goes first."""
    cluster, triggers = pass_.cluster, pass_.triggers
    if not cluster.incomplete_groups:
        return
    causes = [*triggers.room_freed.values(), *triggers.node_changed.values(), *triggers.quotas_changed.values()]
    if not causes:
        return
    decider = pass_.because_of(min(causes))
    incomplete = sorted(cluster.incomplete_groups.values(), key=lambda grant: int(grant.workload))
    work_left = _DEADLOCK_WORK
    for age, grant in enumerate(incomplete):
        if _place_lost_bundles(decider, grant) or work_left <= 0:
            continue
        work_before = cluster.meter.work
        if blockers := _deadlocked_with(cluster, grant, incomplete[age + 1 :]):
            for blocker in blockers:
                reason = f"The older group {cluster.workloads[grant.workload].label} needs its bundles."
                give_up_bundles(decider, blocker, blocker.bundles_in("committed"), reason)
            _place_lost_bundles(decider, grant)
        work_left -= cluster.meter.work - work_before


def _place_lost_bundles(decider: Decider, grant: Grant) -> bool:
    proposals = place(decider.cluster, request_for_lost_bundles(decider.cluster, grant))
    if proposals is None:
        return False
    event: log.BundlesPlaced = {
        "type": "bundle.placed",
        "grant": grant.id,
        "workload": grant.workload,
        "bundles": grant.lost_bundles(),
        "spots": [proposal.logged() for proposal in proposals],
    }
    if must_await_exit(decider.cluster, None, event["spots"]):
        event["held"] = True
    decider.decide(event)
    if grant.queue:
        decider.pass_.triggers.order_changed.setdefault(grant.queue, decider.cause)
    if not grant.awaiting_exit:
        launch(decider, grant)
    return True


def _deadlocked_with(cluster: Cluster, grant: Grant, younger: list[Grant]) -> list[Grant]:
    """The fewest younger groups that must give up their bundles for this one to be whole.

    A younger group counts only if it is stuck too: its own lost bundles fit only where other incomplete groups are.
    Such groups would wait for each other for ever.
    """

    def placeable(group: Grant) -> bool:
        return can_place(cluster, request_for_lost_bundles(cluster, group))

    cluster.meter.work += len(younger) // 4
    younger = [group for group in younger if any(group.placements)]
    if not younger or not could_ever_place(cluster, request_for_lost_bundles(cluster, grant)):
        return []
    with Hypothesis(cluster) as suppose:
        suppose.remove(younger)
        if not placeable(grant):
            return []
    unplaceable, stuck = [group for group in reversed(younger) if not placeable(group)], []
    with Hypothesis(cluster) as suppose:
        suppose.remove(cluster.incomplete_groups.values())
        for group in unplaceable:
            suppose.restore(group)
            if placeable(group):
                stuck.append(group)
            suppose.remove([group])
    with Hypothesis(cluster) as suppose:
        suppose.remove(stuck)
        return suppose.keep_only_needed(lambda: placeable(grant)) if placeable(grant) else []
