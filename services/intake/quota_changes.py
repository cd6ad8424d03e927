"""Checking a change of quota objects against the cluster, and saying what it changes."""

from collections.abc import Collection, Iterator, Mapping

from ...events import limits
from ...events.errors import Refused, suggestion, unknown
from ...events.quota_specs import ObjectKind, Quotas
from ...events.values.amounts import CPU, GPU
from ...projections.state.nodes import Node
from ...projections.state.quota_book import QuotaBook, missing_flavors
from .quota_words import differences_between

NOUNS: dict[ObjectKind, str] = {
    "flavors": "flavor",
    "cohorts": "cohort",
    "queues": "queue",
    "local_queues": "local queue",
    "priority_classes": "priority class",
}


def objects(book: QuotaBook, kind: ObjectKind) -> Mapping[str, object]:
    """The objects of one kind that were applied, by name."""
    match kind:
        case "flavors":
            return book.flavors
        case "cohorts":
            return book.cohort_specs
        case "queues":
            return {name: book.queues[name].spec for name in sorted(book.declared)}
        case "local_queues":
            return book.local_queues
        case "priority_classes":
            return book.priority_classes


def check_deletion(book: QuotaBook, kind: ObjectKind, name: str) -> None:
    if name not in (known := objects(book, kind)):
        raise unknown(NOUNS[kind], name, known)


def check_cohorts(book: QuotaBook, quotas: Quotas) -> None:
    parents = {name: spec["parent"] for name, spec in (book.cohort_specs | quotas.get("cohorts", {})).items()}
    for name in parents if quotas.get("cohorts") else ():
        path = [name]
        while parent := parents.get(path[-1]):
            if parent in path:
                raise Refused(f"The cohorts would form a cycle: {' → '.join([*path, parent])}.")
            path.append(parent)
            if len(path) > limits.COHORT_DEPTH:
                raise Refused(f"The cohort {name} would be more than {limits.COHORT_DEPTH} levels deep.")


def flavor_notices(book: QuotaBook, quotas: Quotas) -> Iterator[str]:
    """Warn of each flavor that a queue names and that doesn't exist. As in Kueue, it may still be applied later."""
    known = book.flavors | quotas.get("flavors", {})
    for name, spec in quotas.get("queues", {}).items():
        for flavor in missing_flavors(spec, known):
            yield f"The queue {name} admits nothing until the flavor {flavor} is applied.{suggestion(flavor, known)}"


def per_user_notices(nodes: Collection[Node], quotas: Quotas) -> Iterator[str]:
    """Warn of each limit on an unknown resource, such as `jobs`, which would hold nobody back."""
    limited = [
        (name, resource)
        for name, spec in quotas.get("queues", {}).items()
        for resource in spec.get("per_user", ())
        if resource not in (CPU, GPU, "memory")
    ]
    offered = {resource for node in nodes for resource in node.capacity} if limited else set()
    for name, resource in limited:
        if resource not in offered:
            yield (
                f"The per_user limit of {name} on {resource} holds only for work that asks for that resource, "
                "and no node has it."
            )


def personal_cluster_notices(quotas: Quotas) -> Iterator[str]:
    """Say which settings do nothing until a cluster is shared."""
    given = {*quotas, *(key for spec in quotas.get("queues", {}).values() for key in spec)}
    if idle := [key for key in ("admins", "rq_user", "users", "max_priority") if key in given]:
        yield f"This cluster is personal, so all are admins. Until it is shared, these do nothing: {', '.join(idle)}."


def changes(book: QuotaBook, quotas: Quotas) -> Iterator[str]:
    for kind, noun in NOUNS.items():
        known = objects(book, kind) if kind in quotas else {}
        for name, spec in quotas[kind].items() if kind in quotas else ():
            if name not in known:
                yield f"{noun} {name}: created"
            elif differences := list(differences_between(known[name], spec)):
                yield f"{noun} {name}: {'; '.join(differences)}"
    for name in quotas.get("priority_classes", ()):
        if (is_default := name in quotas.get("global_defaults", ())) != (name in book.global_defaults):
            yield f"priority class {name}: {'now' if is_default else 'no longer'} a default for jobs that name none"
    if quotas.get("fair_sharing", book.fair_sharing) != book.fair_sharing:
        yield f"fair sharing: {'on' if quotas['fair_sharing'] else 'off'}"
    if quotas.get("admins", book.admins) != book.admins:
        yield f"admins: {', '.join(book.admins) or 'none'} → {', '.join(quotas['admins']) or 'none'}"
    if quotas.get("rq_user", book.rq_user) != book.rq_user:
        yield f"rq_user: {book.rq_user or 'none'} → {quotas['rq_user']}"
