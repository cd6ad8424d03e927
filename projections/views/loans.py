"""How much of its quota each queue has lent."""

from collections import Counter
from collections.abc import Iterable

from ...events.values.amounts import MILLI, in_units, is_size
from .records import QueueRecord, QuotaUse


def with_loans(queues: Iterable[QueueRecord]) -> list[QueueRecord]:
    """The queues in order of name, with `lent` filled in.

    Quota is borrowed from a tree of cohorts, and not from one queue. So what a tree's queues have borrowed is divided
    among its lenders, in proportion to what each has to lend.
    """
    ordered = sorted(queues, key=lambda queue: queue["name"])
    borrowed: Counter[tuple[str | None, str, str]] = Counter()
    lendable = borrowed.copy()
    for queue in ordered:
        for use in queue["quotas"]:
            pool = queue["root"], use["flavor"], use["resource"]
            borrowed[pool] += round(use["borrowed"] * MILLI)
            lendable[pool] += round(use["lendable"] * MILLI)

    def with_loan(root: str | None, use: QuotaUse) -> QuotaUse:
        pool = root, use["flavor"], use["resource"]
        lent = use["lendable"] * min(1, borrowed[pool] / (lendable[pool] or 1))
        return {**use, "lent": in_units(use["resource"], round(lent if is_size(use["resource"]) else lent * MILLI))}

    return [{**queue, "quotas": [with_loan(queue["root"], use) for use in queue["quotas"]]} for queue in ordered]
