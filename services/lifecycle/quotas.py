"""What follows when quota objects change."""

from collections.abc import Collection

from ...events import log
from ...events.quota_specs import ObjectKind
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Queue
from ..passes.current import Pass
from .endings import stop


def on_quotas_changed(pass_: Pass, fact: log.QuotasApplied | log.QuotasDeleted) -> None:
    """Wake the waiting work of each tree that the change touches, and stop the work of queues set to HoldAndDrain."""
    cluster, book = pass_.cluster, pass_.cluster.quotas
    unshielded = [queue for tree in book.trees.values() if tree.shielded_tasks for queue in tree.queues]
    before = {shape: (shape.queue, shape.priority) for shape in cluster.shapes.values()}
    touched = _touched_queues(cluster, fact)
    decider = pass_.log_fact(fact)
    touched += _touched_queues(cluster, fact)
    cluster.meter.work += 12 * len(before) + sum(
        20 + 3 * len(each.quota) for each in (*book.queues.values(), *book.cohorts.values())
    )
    for shape, (queue, priority) in before.items():
        # A deleted queue goes with its last grant, which may end before the cycle looks at its line.
        if (shape.queue, shape.priority) != (queue, priority) or (queue and queue.deleted):
            decider.wake(shape)
            touched += [peer for each in (queue, shape.queue) if each for peer in each.tree.queues]
    for queue in sorted({*touched, *unshielded}, key=lambda queue: queue.name):
        pass_.triggers.quotas_changed.setdefault(queue, decider.cause)
        cluster.meter.work += len(queue.grants) // 2
        for grant in list(queue.grants.values()):
            local = book.local_queues.get(grant.shape.requirements["queue"])
            if "HoldAndDrain" in (queue.spec["stop"], local and local["stop"]):
                stop(decider, grant, "drained")


def _touched_queues(cluster: Cluster, fact: log.QuotasApplied | log.QuotasDeleted) -> list[Queue]:
    """Every queue of the trees that hold an object which the fact names."""
    book = cluster.quotas

    def named(kind: ObjectKind) -> Collection[str]:
        if fact["type"] == "quotas.deleted":
            return [fact["name"]] if fact["kind"] == kind else []
        return fact.get(kind) or ()

    members = [
        *map(book.queues.get, named("queues")),
        *map(book.cohorts.get, named("cohorts")),
        *map(book.queue_behind, named("local_queues")),
    ]
    trees = {book.tree_of(member) for member in members if member}
    if "fair_sharing" in fact or named("flavors") or not book.declared:
        trees.update(book.trees.values())
    return [queue for tree in trees for queue in tree.queues]
