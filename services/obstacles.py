"""What stands between a workload and its start, in words and numbers. Every check is the cycle's own."""

from collections import Counter
from collections.abc import Iterable, Iterator
from heapq import nlargest
from typing import NotRequired, TypedDict

from ..events.amounts import GPU, MILLI, Amounts, all_in_units, format_amount, format_amounts
from ..events.durations import format_duration
from ..events.errors import suggestion
from ..events.log import Reason
from ..events.quotas import DEFAULT_FLAVOR
from ..projections.cluster import Cluster
from ..projections.nodes import Node
from ..projections.quotas import Option, Queue, Slot
from ..projections.workloads import Grant, Shape, Workload
from .assess import Fits, assess
from .backfill import Reservation, Reservations, ask_for_lost_bundles, lacking_on_nodes, way_past
from .constraints import unmatched_key, untolerated
from .flavors import combinations, matching_by_group, uncovered
from .groups import usable_bundles
from .placement import Ask, ask_of, could_ever_place, place

HOLDERS_NAMED = 5


class Holder(TypedDict):
    workload: str
    name: str | None
    user: str | None
    queue: str
    holds: dict[str, int | float]


class Obstacle(TypedDict):
    reason: Reason
    text: str
    wakes: str  # What would lift it.
    never: NotRequired[bool]  # No job's end can lift it.
    flavor: NotRequired[str]
    resource: NotRequired[str]
    workloads: NotRequired[list[str]]  # Those that it waits for, or behind.
    holders: NotRequired[list[Holder]]
    selector: NotRequired[dict[str, list[str]]]  # The labels that a node needs, its flavors' included.
    ruled_out: NotRequired[dict[str, int]]  # How many nodes each constraint rules out.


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
        lacks = _lacks(cluster, queue, shape)
        found += lacks + list(_order(cluster, queue, workload, fits=not lacks))
    return found


def impossibility(cluster: Cluster, shape: Shape) -> str | None:
    """Why it couldn't start even if nothing else ran."""
    queue = shape.queue
    if queue is None:
        return None
    texts: list[list[str]] = []
    for option in combinations(matching_by_group(cluster, queue, shape)):
        texts.append([*_beyond_quota(queue, option), *_beyond_nodes(cluster, shape, option)])
        if not texts[-1]:
            return None
    texts.sort(key=len)
    return " ".join(texts[0]) if texts else _no_flavor(queue, shape)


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
        text = f"It runs after {_listed(each.label for each in before)}."
        yield {"reason": "dependency", "text": text, "wakes": "their success", "workloads": [w.id for w in before]}
    if workload.throttle and workload.granted >= workload.throttle:
        text = f"It runs at most {workload.throttle} tasks at once."
        yield {"reason": "held", "text": text, "wakes": "the end of one of its tasks", "workloads": [workload.id]}


def _of_grant(cluster: Cluster, grant: Grant) -> Iterator[Obstacle]:
    if grant.stopped:
        return
    if grant.id in cluster.broken:
        lost = _no_room(cluster, ask_for_lost_bundles(cluster, grant))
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
            "holders": _holders(cluster, inside, list(shape.request)),
        }


def _lacks(cluster: Cluster, queue: Queue, shape: Shape) -> list[Obstacle]:
    """Of the flavors in which it lacks the least."""
    found = []
    for option in combinations(matching_by_group(cluster, queue, shape)):
        lacks = [_no_quota(cluster, queue, *pair) for pair in option.charge.items() if not queue.fits(dict([pair]))]
        if shape.on_nodes and place(cluster, ask := ask_of(cluster, shape, option.flavors)) is None:
            lacks.append(_no_room(cluster, ask))
        found.append(lacks)
    if not found:
        return [{"reason": "quota", "text": _no_flavor(queue, shape), "wakes": "a change of quotas", "never": True}]
    return min(found, key=lambda lacks: (any(each.get("never") for each in lacks), len(lacks)))


def _no_flavor(queue: Queue, shape: Shape) -> str:
    if names := uncovered(queue, shape):
        return f"The queue {queue.name} has no quota for {_listed(names)}.{suggestion(names[0], queue.group_of)}"
    return f"No flavor of the queue {queue.name} matches its selector and tolerations."


def _named(slot: Slot) -> str:
    return slot[1] if slot[0] == DEFAULT_FLAVOR else f"{slot[1]} of the flavor {slot[0]}"


def _beyond_quota(queue: Queue, option: Option) -> Iterator[str]:
    for slot, amount in option.charge.items():
        if amount > queue.most(slot):
            asked, most = format_amount(slot[1], amount), format_amount(slot[1], queue.most(slot))
            yield f"It needs {asked} {_named(slot)}, but {queue.name} can have at most {most}."


def _no_quota(cluster: Cluster, queue: Queue, slot: Slot, amount: int) -> Obstacle:
    flavor, resource = slot
    obstacle: Obstacle = {"reason": "quota", "text": "", "wakes": "", "flavor": flavor, "resource": resource}
    for text in _beyond_quota(queue, Option({}, {slot: amount})):
        return {**obstacle, "text": text, "wakes": "a change of quotas", "never": True}
    quota, free = queue.quota.get(slot, 0), max(0, queue.free(slot))
    unused = max(0, quota - queue.used.get(slot, 0))
    asked, own, of, more, lent = (
        format_amount(resource, each)
        for each in (amount, min(free, unused), quota, max(0, free - unused), max(0, unused - free))
    )
    text = f"It needs {asked} {_named(slot)}; {queue.name} has {own} of {of} free"
    if queue.parent:
        text += f", as it has lent {lent}" if unused > free else f" and may borrow {more} more"
    grants = [grant for each in queue.tree.queues for grant in each.grants.values() if slot in grant.charge]
    where = f"the cohort {queue.tree.root.name}" if queue.parent else queue.name
    wakes = f"the end of a job in {where}, or a change of its quotas"
    return {**obstacle, "text": f"{text}.", "wakes": wakes, "holders": _holders(cluster, grants, [resource])}


def _beyond_nodes(cluster: Cluster, shape: Shape, option: Option) -> Iterator[str]:
    if shape.on_nodes and not could_ever_place(cluster, ask := ask_of(cluster, shape, option.flavors)):
        yield _too_much_for_nodes(cluster, ask)


def _too_much_for_nodes(cluster: Cluster, ask: Ask) -> str:
    allowed = [node for node in cluster.nodes.by_name.values() if node.ready and ask.allows(node)]
    if not allowed:
        counts = ", ".join(f"{count} {why}" for why, count in _ruled_out(cluster, ask).items())
        return f"No node can take it ({counts})." if counts else "No node has joined."
    for bundle in ask.bundles:
        for name, amount in bundle.items():
            largest = max(allowed, key=lambda node: node.capacity.get(name, 0))
            if (has := largest.capacity.get(name, 0)) < amount:
                return f"It asks for {format_amount(name, amount)} {name}, but {_largest(allowed, largest, name, has)}"
    nodes = "the one node" if len(allowed) == 1 else f"the {len(allowed)} nodes"
    return f"It asks for {_asked(ask)}, which {nodes} that it may use couldn't hold even if empty."


def _largest(allowed: list[Node], largest: Node, name: str, has: int) -> str:
    if has:
        return f"the largest node ({largest.name}) has {format_amount(name, has)}."
    known = {resource for node in allowed for resource, amount in node.capacity.items() if amount}
    return f"the nodes that it may use have 0.{suggestion(name, known - {'cpu'} if name == GPU else known, cutoff=0.6)}"


def _asked(ask: Ask) -> str:
    if len(ask.bundles) == 1:
        return format_amounts(ask.bundles[0])
    kinds = Counter(format_amounts(bundle) for bundle in ask.bundles)
    return f"{_listed(f'{count} x ({kind})' for kind, count in kinds.items())} as {ask.strategy}"


def _no_room(cluster: Cluster, ask: Ask) -> Obstacle:
    obstacle: Obstacle = {"reason": "nodes", "text": "", "wakes": "", "ruled_out": _ruled_out(cluster, ask)}
    obstacle["selector"] = {key: list(values) for key, values in ask.selector.items()}
    if not could_ever_place(cluster, ask):
        text = _too_much_for_nodes(cluster, ask)
        return {**obstacle, "text": text, "wakes": "a node that joins, grows or is uncordoned", "never": True}
    nodes, names = list(filter(ask.could_use, cluster.nodes.by_name.values())), sorted(lacking_on_nodes(cluster, ask))
    most = format_amounts({name: max(0, *(node.free.get(name, 0) for node in nodes)) for name in names})
    text = f"It needs {_asked(ask)}; the most that is free on a node that could hold it is {most}."
    if GPU in names and any(left % MILLI for node in nodes for left in node.devices.values()):
        text += " Some of that is shares of different GPUs."
    grants = {number: cluster.grants[number] for node in nodes for number in node.grants}
    holders = _holders(cluster, [grant for grant in grants.values() if grant.queue], names)
    return {**obstacle, "text": text, "wakes": "room that frees on such a node, or a new node", "holders": holders}


def _ruled_out(cluster: Cluster, ask: Ask) -> dict[str, int]:
    def first_fault(node: Node) -> str | None:
        if not node.ready:
            return "cordoned" if node.alive else "dead"
        if ask.pinned and node is not ask.preferred:
            return "not its node"
        if key := unmatched_key(ask.selector, node.labels):
            return f"without {key}={'|'.join(ask.selector[key])}"
        if taint := untolerated(node.taints, ask.tolerations):
            return f"tainted {taint['key']}"
        if not any(map(node.could_hold, ask.bundles)):
            return "too small"
        return None if any(map(node.fits, ask.bundles)) else "busy"

    return dict(Counter(filter(None, map(first_fault, cluster.nodes.by_name.values()))))


def _holders(cluster: Cluster, grants: Iterable[Grant], resources: list[str]) -> list[Holder]:
    held: dict[tuple[str, str], Counter[str]] = {}
    for grant in grants:
        amounts: Amounts = {name: grant.shape.request[name] for name in resources if name in grant.shape.request}
        if amounts and not grant.stopped:
            identity = next(iter(grant.tasks))[0]
            queue = grant.queue.name if grant.queue else grant.shape.needs["queue"]
            held.setdefault((identity, queue), Counter()).update(amounts)
    holders: list[Holder] = []
    for identity, queue in nlargest(HOLDERS_NAMED, sorted(held), key=lambda key: [held[key][r] for r in resources]):
        workload = cluster.workloads.get(identity)
        name, user = (workload.name, workload.user) if workload else (None, None)
        holds = all_in_units(held[identity, queue])
        holders.append({"workload": identity, "name": name, "user": user, "queue": queue, "holds": holds})
    return holders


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
    text = f"The quota that it needs is kept for {_listed(each.label for each in heads) or 'work that goes first'}."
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


def _listed(words: Iterable[str]) -> str:
    listed = list(words)
    if len(listed) > HOLDERS_NAMED:
        listed[HOLDERS_NAMED:] = [f"{len(listed) - HOLDERS_NAMED} more"]
    return " and ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))
