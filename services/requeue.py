"""Which change wakes which parked shapes.

| change | wakes |
|---|---|
| quota is freed | its tree's shapes that wait for quota |
| room is freed on a node, or a node changes | shapes of any tree that wait for nodes and fit there, or are held back |
| a node changes | shapes with an affinity to it |
| room is freed in a group, or it commits | the shapes that wait in that group |
| a quota object changes | every shape of the trees that it touches |
| a head or a reservation changes | shapes that are held back |
| an admission, or a pardon | its tree's shapes that can preempt, and shapes that are held back |
"""

from collections.abc import Iterable, Iterator

from ..projections.cluster import Cluster
from ..projections.nodes import Node
from ..projections.quotas import Queue, Tree
from ..projections.workloads import Shape
from .passes import Pass
from .triggers import Triggers

_Woken = Iterator[tuple[Iterable[Shape], int]]


def requeue(step: Pass) -> None:
    """Wake what the changes so far can help. Those of admissions wait for `requeue_after_admissions`."""
    triggers, step.triggers = step.triggers, Triggers()
    step.triggers.admitted = triggers.admitted
    for queue, cause in triggers.order_changed.items():
        step.agenda.queues.setdefault(queue, cause)
    _wake(step, _helped_by(step.cluster, triggers), pardoned=_trees(triggers.outside))


def requeue_after_admissions(step: Pass) -> bool:
    """Called when the cycles rest, so that a burst of admissions costs one retry. Says if there is more to do."""
    admitted, step.triggers.admitted = step.triggers.admitted, {}
    woken = [(tree.parked["admission"], cause) for tree, cause in _trees(admitted).items()]
    if admitted:
        woken.append((step.cluster.parked["order"], min(admitted.values())))
    _wake(step, iter(woken), pardoned={})
    return bool(step.agenda.unsorted)


def _helped_by(cluster: Cluster, triggers: Triggers) -> _Woken:
    for tree, cause in _trees(triggers.quota_freed).items():
        yield tree.parked["quota"], cause
    for queue, cause in triggers.quotas_changed.items():
        yield queue.line.members.values(), cause
    for tree, cause in _trees(triggers.outside).items():
        yield tree.parked["admission"], cause
    for tree, cause in _trees(triggers.order_changed).items():
        yield _held_back(tree.parked["admission"]), cause
    for group, cause in triggers.bundle_freed.items():
        yield cluster.parked_in_group.get(group, ()), cause
    for node, cause in triggers.node_changed.items():
        yield cluster.preferring.get(node.name, ()), cause
    if nodes := triggers.room_freed | triggers.node_changed:
        for shape in cluster.parked["nodes"]:
            if helper := _node_that_helps(shape, triggers.room_freed, triggers.node_changed):
                yield (shape,), nodes[helper]
    if causes := [*nodes.values(), *triggers.order_changed.values(), *triggers.quotas_changed.values()]:
        yield cluster.parked["order"], min(causes)


def _node_that_helps(shape: Shape, freed: Iterable[Node], changed: Iterable[Node]) -> Node | None:
    """A changed node may let it fit some day, and victims may make up the rest of the room."""
    assert shape.parking
    for node in changed:
        if node.ready or not shape.parking.never:
            return node
    if not shape.parking.never:
        preempts = "admission" in shape.parking.wakes
        for node in freed:
            if node.ready and (preempts or any(map(node.fits, shape.bundles))):
                return node
    return None


def _held_back(shapes: Iterable[Shape]) -> list[Shape]:
    return [shape for shape in shapes if shape.parking and shape.parking.reason == "order"]


def _trees(queues: dict[Queue, int]) -> dict[Tree, int]:
    trees: dict[Tree, int] = {}
    for queue, cause in queues.items():
        trees.setdefault(queue.tree, cause)
    return trees


def _wake(step: Pass, woken: _Woken, pardoned: dict[Tree, int]) -> None:
    """Wake the shapes, and log for each tree how many workloads that was, and the earliest cause."""
    agenda = step.agenda
    tallies = {tree: (cause, 0) for tree, cause in pardoned.items()}
    for shapes, cause in woken:
        for shape in shapes:
            if shape.parking and shape.queue and shape not in agenda.awake:
                earliest, workloads = tallies.get(shape.queue.tree, (cause, 0))
                tallies[shape.queue.tree] = min(earliest, cause), workloads + len(shape.waiting)
            agenda.wake(shape, cause)
    for tree in sorted(tallies, key=lambda tree: (tree.root.name, tree.root.height)):
        step.cause, workloads = tallies[tree]
        if tree in pardoned:
            step.record({"type": "cohort.requeued", "cohort": tree.root.name, "workloads": workloads, "pardons": True})
        else:
            step.record({"type": "cohort.requeued", "cohort": tree.root.name, "workloads": workloads})
