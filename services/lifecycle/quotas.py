"""What follows when quota objects change."""

from typing import Any

from ...events import log
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Queue
from ..passes.current import Pass
from .endings import stop


def on_quotas_changed(pass_: Pass, fact: log.QuotasApplied | log.QuotasDeleted) -> None:
    """Wake the trees that it touches, as they were and as they are."""
    cluster, book = pass_.cluster, pass_.cluster.quotas
    unshielded = [queue for tree in book.trees.values() if tree.shielded_tasks for queue in tree.queues]
    before = {shape: (shape.queue, shape.priority) for shape in cluster.shapes.values()}
    touched = _touched_queues(cluster, fact)
    pass_.record(fact)
    touched += _touched_queues(cluster, fact)
    for shape, (queue, priority) in before.items():
        # A deleted queue goes with its last grant, which may end before the cycle looks at its line.
        if (shape.queue, shape.priority) != (queue, priority) or (queue and queue.deleted):
            pass_.agenda.wake(shape, pass_.cause)
            touched += [peer for each in (queue, shape.queue) if each for peer in each.tree.queues]
    for queue in sorted({*touched, *unshielded}, key=lambda queue: queue.name):
        pass_.triggers.quotas_changed.setdefault(queue, pass_.cause)
        for grant in list(queue.grants.values()):
            local = book.local_queues.get(grant.shape.requirements["queue"])
            if grant.id in cluster.grants and "HoldAndDrain" in (queue.spec["stop"], local and local["stop"]):
                stop(pass_, grant, "drained")


def _touched_queues(cluster: Cluster, fact: log.QuotasApplied | log.QuotasDeleted) -> list[Queue]:
    book = cluster.quotas
    named: Any = {fact["kind"]: [fact["name"]]} if fact["type"] == "quotas.deleted" else fact
    members = [
        *map(book.queues.get, named.get("queues", ())),
        *map(book.cohorts.get, named.get("cohorts", ())),
        *map(book.queue_behind, named.get("local_queues", ())),
    ]
    trees = {book.tree_of(member) for member in members if member}
    if "fair_sharing" in named or named.get("flavors") or not book.declared:
        trees.update(book.trees.values())
    return [queue for tree in trees for queue in tree.queues]
