"""What a pass changed in queues' quotas and on nodes."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypedDict

from ...events.log import Event
from ...events.quota_specs import plain_queue
from ...events.values.amounts import MILLI
from ..fold import apply
from ..state.cluster import Cluster
from .cluster import node_record, queue_record

_SAID_BY_QUOTAS = "quotas", "groups", "open"
_QUOTA_FIGURES = "nominal", "used", "borrowed", "borrow_limit", "lend_limit"
_NODE_FIELDS = "state", "reason", "labels", "taints", "gpu_fault", "maintenance"


class BookChange(TypedDict):
    """One thing about a queue or a node that differs after a pass. Amounts are in CPUs, GPUs or bytes."""

    kind: Literal["queue", "node"]
    name: str
    field: str
    resource: str | None
    flavor: str | None
    before: object  # None if it had none.
    after: object


class _Subject(NamedTuple):
    kind: Literal["queue", "node"]
    name: str


class _Figure(NamedTuple):
    field: str
    resource: str | None = None
    flavor: str | None = None


def fold_noting_changes(cluster: Cluster, events: Sequence[Event], wanted: Sequence[bool]) -> list[BookChange]:
    """Fold a pass, and return how all of it changed the queues and nodes that its wanted events touch."""
    before: dict[_Subject, dict[_Figure, object]] = {}
    shown: set[_Subject] = set()
    for event, is_wanted in zip(events, wanted, strict=True):
        for subject in _touched_by(cluster, event):
            if subject not in before:
                before[subject] = _figures(cluster, subject)
            if is_wanted:
                shown.add(subject)
        apply(cluster, event)
    in_order = sorted(shown, key=lambda subject: (subject.kind == "node", subject.name))
    return [change for each in in_order for change in _differences(each, before[each], _figures(cluster, each))]


def _touched_by(cluster: Cluster, event: Event) -> Iterator[_Subject]:
    """The queues and nodes that folding this event may change."""
    nodes, queues = [node] if isinstance(node := event.get("node"), str) else [], []
    if "grant" in event and (grant := cluster.grants.get(event["grant"])):  # type: ignore[typeddict-item]
        nodes += [each.name for each in grant.nodes()]
        queues += [grant.queue.name] if grant.queue else []
    if event["type"] == "workload.admitted" or event["type"] == "bundle.placed" or event["type"] == "grant.reinstated":
        nodes += [spot["node"] for spot in event["spots"]]
        queues += [queue.name] if (queue := cluster.workloads[event["workload"]].shape.queue) else []
    elif event["type"] == "quotas.applied":
        queues += [*cluster.quotas.queues, *event.get("queues", ())]
    elif event["type"] == "quotas.deleted":
        queues += cluster.quotas.queues
    yield from (_Subject("node", name) for name in nodes)
    yield from (_Subject("queue", name) for name in queues)


def _figures(cluster: Cluster, subject: _Subject) -> dict[_Figure, object]:
    """What there is to say of a queue or a node now. That is nothing if there is none of that name."""
    figures: dict[_Figure, object] = {}
    if subject.kind == "node" and (node := cluster.nodes.by_name.get(subject.name)):
        record = node_record(cluster, node)
        figures |= {_Figure(name): record.get(name) or None for name in _NODE_FIELDS}
        figures |= {_Figure("capacity", resource): amount for resource, amount in record["capacity"].items()}
        figures |= {_Figure("free", resource): amount for resource, amount in record["free"].items()}
        figures[_Figure("occupied_gpus")] = [gpu["device"] for gpu in record["gpus"] if gpu["occupied"]] or None
    elif subject.kind == "queue" and (queue := cluster.quotas.queues.get(subject.name)):
        figures[_Figure("state")] = "deleted" if queue.deleted else "inactive" if queue.inactive else "active"
        for use in queue_record(queue, [], {})["quotas"]:
            figures |= {_Figure(name, use["resource"], use["flavor"]): use.get(name) for name in _QUOTA_FIGURES}
        figures |= {_Figure(name): value for name, value in queue.spec.items() if name not in _SAID_BY_QUOTAS}
        figures[_Figure("weight")] = queue.weight / MILLI
    return figures


# What a figure counts as where it is missing, so that a new queue shows only the settings that it was given.
_USUAL: dict[str, object] = {**plain_queue(), "weight": 1, "used": 0, "borrowed": 0}


def _differences(
    subject: _Subject, before: dict[_Figure, object], after: dict[_Figure, object]
) -> Iterator[BookChange]:
    for figure in before | after:
        was, now = (figures.get(figure, _USUAL.get(figure.field)) for figures in (before, after))
        if was != now:
            yield {
                "kind": subject.kind,
                "name": subject.name,
                "field": figure.field,
                "resource": figure.resource,
                "flavor": figure.flavor,
                "before": was,
                "after": now,
            }
