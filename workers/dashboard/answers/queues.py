"""The page Queues."""

from collections.abc import Iterator

from ....projections.views.records import QueueRecord
from ..query import Query
from .jobs import job_counts

QUEUES_SHOWN = 30


def list_queues(query: Query) -> dict[str, object]:
    queues = _queues(query)
    found = [queue for queue in queues if query.finds(_texts(queue))]
    counts, _ = job_counts(query)
    return {"queues": found[:QUEUES_SHOWN], "total": len(found), "loans": _loans(queues), "counts": counts}


def quota_history(query: Query) -> dict[str, object]:
    shown = [queue["name"] for queue in _queues(query) if query.finds(_texts(queue))][:QUEUES_SHOWN]
    with query.source.folded(query.moment) as folded:
        return folded.quota_samples.series(set(shown))


def _queues(query: Query) -> list[QueueRecord]:
    """Borrowers, lenders, those with jobs, and the rest. The built-in queue is left out while only others are used."""
    with query.source.views(query.moment) as views:
        queues = views.queues()

    def order(queue: QueueRecord) -> tuple[bool, bool, bool]:
        borrows, lends = any(use["borrowed"] for use in queue["quotas"]), any(use["lent"] for use in queue["quotas"])
        return not borrows, not lends, not (queue["pending"] or queue["running"])

    return sorted(
        [each for each in queues if each["quotas"] or each["pending"] or each["running"]] or queues, key=order
    )


def _texts(queue: QueueRecord) -> Iterator[str | None]:
    yield from (queue["name"], queue["strategy"], queue["inactive"], queue["cohort"] and f"cohort {queue['cohort']}")
    yield from queue["local_queues"]
    for use in queue["quotas"]:
        yield from (use["resource"], use["flavor"], "borrows" * bool(use["borrowed"]), "lends" * bool(use["lent"]))


def _loans(queues: list[QueueRecord]) -> list[dict[str, object]]:
    """For each resource that is borrowed under a top-level cohort, who borrows and who lends how much."""
    borrowers: dict[tuple[str, str, str], list[tuple[str, float]]] = {}
    lenders = borrowers.copy()
    for queue in queues:
        for use in queue["quotas"]:
            for side, amount in (borrowers, use["borrowed"]), (lenders, use["lent"]):
                if amount:
                    pool = queue["root"] or "", use["flavor"], use["resource"]
                    side.setdefault(pool, []).append((queue["name"], amount))
    return [
        {"cohort": pool[0], "flavor": pool[1], "resource": pool[2], "borrowers": each, "lenders": lenders.get(pool, [])}
        for pool, each in sorted(borrowers.items())
    ]
