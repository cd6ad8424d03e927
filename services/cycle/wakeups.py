"""Which change wakes which parked shapes.

| change | reaches the shapes that wait for | of |
|---|---|---|
| quota is freed | quota | its tree |
| a user's work ends, or their waiting work moves | that user's limit | its queue |
| room is freed, or a node changes | nodes, and order | any tree, a few queues at a time while room is left |
| a node changes | capacity, or that node | any tree |
| room is freed in a group, or it commits | that group | |
| a quota object changes | anything | the trees that it touches |
| a head or a reservation changes | order | any tree |
| a grant outlives its expected time, or held-back work is overdue | order | any tree |
| an admission, or the end of a shield | admission, and order | its tree |
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

from ...events.log import CohortRequeued
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Queue, Shape, Tree
from ..admission.backfill import FOREIGN_RESERVATIONS
from ..admission.user_claims import UserClaims
from ..passes.agenda import Agenda
from ..passes.current import WORK_IN_STAGE, Pass
from ..passes.triggers import Triggers
from ..placement.flavors import options_by_group

QUEUES_OFFERED_AT_ONCE = 8  # They compete for freed room in one cycle. Others join each next cycle.


class _WakeRound:
    """What one round wakes, to be logged as one event for each tree, with its earliest cause."""

    def __init__(self, pass_: Pass) -> None:
        self.pass_ = pass_
        self.causes: dict[Tree, int] = {}
        self.queues: dict[Tree, set[str]] = {}

    def wake(self, shapes: Iterable[Shape], cause: int) -> None:
        agenda = self.pass_.agenda
        for shape in shapes:
            if shape.parking and shape.queue and shape not in agenda.awake:
                self._note(shape.queue, cause)
            agenda.wake(shape, cause)

    def wake_those_that_can(self, shapes: Iterable[Shape], cause: int) -> None:
        """Of these shapes, wake those that may have a victim now, and those that were only held back for others."""
        agenda = self.pass_.agenda
        held_back: dict[Queue, list[Shape]] = {}
        blocked: dict[Queue, list[Shape]] = {}
        for shape in shapes:
            if shape.queue:
                (held_back if _is_held_back(shape) else blocked).setdefault(shape.queue, []).append(shape)
        for queue, its_shapes in blocked.items():
            self.wake(filter(agenda.may_preempt, agenda.within_reach(queue, its_shapes)), cause)
        for queue, its_shapes in held_back.items():
            self.wake(agenda.backfill_candidates(queue, its_shapes), cause)

    def wake_held_back(self, queue: Queue, cause: int) -> None:
        """Wake those of a queue's shapes that fitted, and were only held back for others."""
        if queue in self.pass_.cluster.waiting.held_back.queues:
            self.wake_those_that_can(filter(_is_held_back, queue.parked["admission"].candidates()), cause)

    def wake_in_turn(self, queue: Queue, cause: int) -> None:
        if queue not in self.pass_.agenda.wake_cursors:
            self._note(queue, cause)
        self.pass_.agenda.wake_in_turn(queue, cause)

    def _note(self, queue: Queue, cause: int) -> None:
        self.causes[queue.tree] = min(cause, self.causes.get(queue.tree, cause))
        self.queues.setdefault(queue.tree, set()).add(queue.name)

    def log(self, unshielded: dict[Tree, int]) -> None:
        causes = unshielded | self.causes
        for tree in sorted(causes, key=lambda tree: (tree.root.name, tree.root.height)):
            queues = sorted(self.queues.get(tree, ()))
            event: CohortRequeued = {"type": "cohort.requeued", "cohort": tree.root.name, "queues": queues}
            if tree in unshielded:
                event["clears_shields"] = True
            self.pass_.because_of(causes[tree]).decide(event)


def wake_parked(pass_: Pass) -> None:
    """Wake what the changes so far can help. Those of admissions wait for `wake_after_admissions`."""
    round_, triggers, pass_.triggers = _WakeRound(pass_), pass_.triggers, Triggers()
    pass_.triggers.admitted = triggers.admitted
    if triggers.quota_freed or triggers.quotas_changed or triggers.user_freed:
        _wake_for_quota(round_, triggers)
    if triggers.shields_expired or triggers.order_changed:
        _wake_for_order(round_, triggers)
    for group, cause in triggers.bundle_freed.items():
        round_.wake(pass_.cluster.waiting.parked_in_group.get(group, ()), cause)
    if triggers.node_changed:
        _wake_for_changed_nodes(round_, triggers.node_changed)
    _wake_for_room(round_, triggers)
    if pass_.agenda.unoffered:
        _offer_room(round_, pass_.agenda.unoffered)
    if round_.causes or triggers.shields_expired:
        round_.log(unshielded=_trees(triggers.shields_expired))


def wake_for_time(pass_: Pass) -> None:
    """Have held-back work tried again, as reserved starts or turns have changed with no event."""
    for queue in sorted(pass_.cluster.waiting.held_back.queues, key=attrgetter("name")):
        pass_.triggers.order_changed.setdefault(queue, pass_.last_fact)


def wake_reordered(pass_: Pass) -> None:
    """Have each queue put a head forward in which it is no longer the turn of the shape with the reservation.

    Where a user's waiting work has moved, their work at `per_user` is looked at again too.
    """
    cluster, agenda = pass_.cluster, pass_.agenda
    for queue, users in cluster.waiting.reordered.items():
        for user in users:
            for shape in _within_user_limit(cluster, queue, user):
                agenda.wake(shape, pass_.last_fact)
        if reserver := queue.reserver:
            if "per_user" in queue.spec and queue.over_user_limit(reserver):
                agenda.wake(reserver, pass_.last_fact)
            elif queue not in agenda.queues and cluster.first_in_line(queue) is not reserver:
                agenda.queues[queue] = pass_.last_fact
    cluster.waiting.reordered.clear()


def _wake_for_quota(round_: _WakeRound, triggers: Triggers) -> None:
    for queue, cause in triggers.quotas_changed.items():
        round_.wake([*queue.line.members.values(), *queue.infeasible.members.values()], cause)
    for (queue, user), cause in triggers.user_freed.items():
        round_.wake(_within_user_limit(round_.pass_.cluster, queue, user), cause)
    for queue, cause in _peers(triggers.quota_freed):
        if queue.parked["quota"].shapes:
            round_.wake_in_turn(queue, cause)
            round_.wake_held_back(queue, cause)
    for tree in _trees(triggers.quota_freed | triggers.quotas_changed):
        for queue in tree.queues:
            if queue.spec["strategy"] == "BestEffortFIFO":
                round_.pass_.agenda.tried_up_to[queue] = ()


def _within_user_limit(cluster: Cluster, queue: Queue, user: str) -> list[Shape]:
    """Those of a user's shapes that were parked for `per_user`, and that it no longer holds back."""
    limited, claims = queue.at_user_limit.get(user, {}), UserClaims(cluster, queue, user)
    cluster.meter.work += 2 * len(limited)
    return [shape for shape in limited if not (queue.over_user_limit(shape) or claims.against(shape))]


def _wake_for_order(round_: _WakeRound, triggers: Triggers) -> None:
    """Wake what may now preempt, or is no longer held back by a head or a reservation."""
    for queue, cause in _peers(triggers.shields_expired):
        round_.wake_those_that_can(queue.parked["admission"].candidates(), cause)
    for queue, cause in triggers.order_changed.items():
        round_.pass_.agenda.queues.setdefault(queue, cause)
    for queue, cause in _peers(triggers.order_changed):
        round_.wake_held_back(queue, cause)


def _wake_for_room(round_: _WakeRound, triggers: Triggers) -> None:
    """Wake what waits for a slot or behind a reservation of nodes, and line up the trees to be offered freed room."""
    cluster, agenda = round_.pass_.cluster, round_.pass_.agenda
    parked, nodes = cluster.waiting.parked, triggers.room_freed | triggers.node_changed
    if parked["order"].shapes and (
        causes := [*nodes.values(), *triggers.order_changed.values(), *triggers.quotas_changed.values()]
    ):
        round_.wake_those_that_can(parked["order"].candidates(), min(causes))
    if nodes and parked["slot"].shapes:
        round_.wake(parked["slot"].shapes, min(nodes.values()))
    if nodes and parked["nodes"].shapes:
        agenda.room |= {node: cause for node, cause in nodes.items() if node.ready}
        agenda.unoffered = _trees_with_a_use_for_room(cluster, agenda)


def _wake_for_changed_nodes(round_: _WakeRound, changed: dict[Node, int]) -> None:
    """Wake the shapes that prefer one of these nodes, and those too large for the old nodes that one could hold."""
    cluster, sizes_seen = round_.pass_.cluster, set()
    oversized = cluster.waiting.parked["capacity"].shapes
    give_up_at = cluster.meter.work + WORK_IN_STAGE
    for node, cause in changed.items():
        round_.wake(cluster.waiting.preferring.get(node.name, ()), cause)
        if oversized and node.ready and (size := tuple(node.capacity.items())) not in sizes_seen:
            sizes_seen.add(size)
            cluster.meter.work += 2 * len(oversized)
            if cluster.meter.work > give_up_at:  # Their tries can be spread over passes, and this check can't.
                round_.wake(oversized, cause)
                oversized = {}
            round_.wake((shape for shape in oversized if any(map(node.could_hold, shape.distinct_bundles))), cause)


def wake_after_admissions(pass_: Pass) -> bool:
    """Wake what this pass's admissions can help, and say whether there is any.

    It is called only when the cycles rest, so that a burst of admissions costs one more try and not one each.
    """
    if admitted := pass_.triggers.admitted:
        pass_.triggers.admitted, round_ = {}, _WakeRound(pass_)
        for queue, cause in _peers(admitted):
            if (parked := queue.parked["admission"]).shapes:
                round_.wake_those_that_can(parked.candidates(), cause)
        for queue, cause in admitted.items():  # Work on loan can pass a strict head, and take its user to their limit.
            is_strict = queue.spec["strategy"] == "StrictFIFO"
            if is_strict and queue.line and queue.over_user_limit(head := queue.line.first()):
                round_.wake([head], cause)
        if (parked := pass_.cluster.waiting.parked["order"]).shapes:
            round_.wake_those_that_can(parked.candidates(), min(admitted.values()))
        if round_.causes:
            round_.log(unshielded={})
    return bool(pass_.agenda.unsorted)


def _offer_room(round_: _WakeRound, trees: Iterator[Tree]) -> None:
    """Wake the next few trees that could use the freed room. A tree's queues compete, so they wake together."""
    agenda, queues = round_.pass_.agenda, 0
    if agenda.has_room_for_any(round_.pass_.cluster.waiting.parked["nodes"]):
        cause = min(agenda.room.values())
        for tree in trees:
            for queue in tree.queues:
                if queue.parked["nodes"].shapes:
                    round_.wake_in_turn(queue, cause)
                    queues += 1
            if queues >= QUEUES_OFFERED_AT_ONCE:
                return
    agenda.unoffered = None


def _trees_with_a_use_for_room(cluster: Cluster, agenda: Agenda) -> Iterator[Tree]:
    offered = set()
    for queue in _in_order_of_claim(cluster):
        if queue.tree not in offered and any(map(agenda.has_room_for, queue.parked["nodes"].candidates())):
            offered.add(queue.tree)
            yield queue.tree


def _in_order_of_claim(cluster: Cluster) -> Iterator[Queue]:
    """The queues that want room, as a cycle would serve them: by reservation, within quota, then by position."""

    def borrows(queue: Queue, shape: Shape) -> bool:
        groups = options_by_group(cluster, queue, shape)
        within_quota = all(any(queue.fits_own_quota(option.charge) for option in options) for options in groups)
        return not within_quota or queue.group_of.keys().isdisjoint(shape.request)

    if len(cluster.waiting.wanting_room) > 1:
        for _, shape in list(islice(cluster.waiting.reservers.in_order(), FOREIGN_RESERVATIONS)):
            if shape.queue in cluster.waiting.wanting_room and not borrows(shape.queue, shape):
                yield shape.queue
    yield from sorted(
        cluster.waiting.wanting_room, key=lambda queue: (borrows(queue, queue.line.first()), queue.line.first_key())
    )


def _is_held_back(shape: Shape) -> bool:
    return shape.parking is not None and shape.parking.reason == "order"


def _trees(queues: dict[Queue, int]) -> dict[Tree, int]:
    trees: dict[Tree, int] = {}
    for queue, cause in queues.items():
        trees.setdefault(queue.tree, cause)
    return trees


def _peers(queues: dict[Queue, int]) -> list[tuple[Queue, int]]:
    """Every queue of these queues' trees."""
    return [(queue, cause) for tree, cause in _trees(queues).items() for queue in tree.queues] if queues else []
