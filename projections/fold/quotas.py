"""How events change quota objects."""

from ...events import log
from ...events.quota_specs import DEFAULT_QUEUE, plain_queue
from ..state.cluster import Cluster
from ..state.workloads import Queue
from .ledgers import review_ledgers, shapes_with_ledger


def quotas_applied(cluster: Cluster, event: log.QuotasApplied) -> None:
    book = cluster.quotas
    balanced, had_ledger = _balanced_shapes(cluster), shapes_with_ledger(cluster)
    book.flavors.update(event.get("flavors", {}))
    book.cohort_specs.update(event.get("cohorts", {}))
    book.local_queues.update(event.get("local_queues", {}))
    book.priority_classes.update(event.get("priority_classes", {}))
    book.global_defaults.difference_update(event.get("priority_classes", ()))
    book.global_defaults.update(event.get("global_defaults", ()))
    book.fair_sharing = event.get("fair_sharing", book.fair_sharing)
    book.admins, book.rq_user = event.get("admins", book.admins), event.get("rq_user", book.rq_user)
    for name, spec in event.get("queues", {}).items():
        queue = book.queues.setdefault(name, Queue(name))
        queue.spec, queue.deleted = spec, False
        book.declared.add(name)
    _rebind(cluster, balanced)
    review_ledgers(cluster, had_ledger)


def quotas_deleted(cluster: Cluster, event: log.QuotasDeleted) -> None:
    book, name = cluster.quotas, event["name"]
    balanced, had_ledger = _balanced_shapes(cluster), shapes_with_ledger(cluster)
    match event["kind"]:
        case "flavors":
            del book.flavors[name]
        case "cohorts":
            del book.cohort_specs[name]
        case "local_queues":
            del book.local_queues[name]
        case "priority_classes":
            del book.priority_classes[name]
            book.global_defaults.discard(name)
        case "queues":
            book.declared.remove(name)
            book.queues[name].deleted = True
            _remove_if_idle(cluster, book.queues[name])
            if not book.declared:
                built_in = book.queues.setdefault(DEFAULT_QUEUE, Queue(DEFAULT_QUEUE))
                built_in.spec, built_in.deleted = plain_queue(), False
    _rebind(cluster, balanced)
    review_ledgers(cluster, had_ledger)


def finish_deletion(cluster: Cluster, queue: Queue) -> None:
    if _remove_if_idle(cluster, queue):
        cluster.rebind()


def _remove_if_idle(cluster: Cluster, queue: Queue) -> bool:
    idle = not queue.grants and not queue.exiting
    if idle:
        del cluster.quotas.queues[queue.name]
    return idle


def _balanced_shapes(cluster: Cluster) -> set[bytes]:
    shapes = cluster.shapes.values()
    return {shape.key for shape in shapes if shape.queue and shape.queue.spec["strategy"] == "BalancedFIFO"}


def _rebind(cluster: Cluster, balanced_before: set[bytes]) -> None:
    """Rebind, and line up again the shapes that entered or left BalancedFIFO, which gives turns differently."""
    cluster.rebind()
    for key in balanced_before ^ _balanced_shapes(cluster):
        for workload in list(cluster.shapes[key].waiting.members.values()):
            cluster.waiting.line_up(workload)
