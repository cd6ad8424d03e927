"""Turning a worker's join into facts."""

from collections.abc import Iterator

from pydantic import ValidationError

from ...events import log, reports
from ...events.errors import Refused
from ...events.ids import TaskId
from ...events.orders import NODE_PROTOCOL
from ...events.values.fields import Capacity, Model, Taints, first_problem
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..lifecycle.losses import grants_on, lost_attempt
from ..lifecycle.protocol import mismatch_text


class _ParsedJoin(Model):
    """The fields of a join that arrive as an operator wrote them."""

    resources: Capacity
    taints: Taints


def check_protocol(join: dict[object, object]) -> None:
    """Refuse a worker of another version. This comes before validation, as its join may have other fields."""
    if isinstance(protocol := join.get("protocol", 1), int) and protocol != NODE_PROTOCOL:
        raise Refused(mismatch_text(protocol))


def facts_of_join(cluster: Cluster, report: reports.Join, incarnation: str) -> Iterator[log.Fact]:
    """A refusal is raised at once. Each fact is then made only once the one before it is folded."""
    try:
        parsed = _ParsedJoin.model_validate({"resources": report["resources"], "taints": report.get("taints", [])})
    except ValidationError as error:
        raise first_problem(error, ()) from None
    joined: log.NodeJoined = {
        "type": "node.joined",
        "node": report["node"],
        "incarnation": incarnation,
        "address": report.get("address", "127.0.0.1"),
        "capacity": parsed.resources,
        "labels": report.get("labels", {}),
        "taints": [taint.logged() for taint in parsed.taints],
        "protocol": NODE_PROTOCOL,
    }
    if "slots" in report:
        joined["slots"] = report["slots"]
    if "boot" in report:
        joined["boot"] = report["boot"]
    if "only_for" in report:
        joined["only_for"] = report["only_for"]
    return _facts(cluster, joined, report.get("found", []))


def _facts(cluster: Cluster, joined: log.NodeJoined, found: list[reports.FoundTask]) -> Iterator[log.Fact]:
    earlier = cluster.nodes.by_name.get(joined["node"])
    if earlier and earlier.alive and not cluster.nodes.taken_over_by(joined):
        yield {"type": "node.lost", "node": earlier.name, "reason": "its worker started again"}
    yield joined
    node = cluster.nodes.by_name[joined["node"]]
    adopted = {(task["grant"], task["workload"], task["index"], task.get("rank")) for task in found}
    for grant in grants_on(cluster, node):
        if not grant.launched:
            continue
        for rank in grant.ranks_on(node):
            for workload_id, index in list(grant.tasks):
                if (grant.id, workload_id, index, rank) not in adopted:
                    yield _not_found(node, grant, (workload_id, index), rank)


def _not_found(node: Node, grant: Grant, task: TaskId, rank: int | None) -> log.Fact:
    """What became of a command that the new worker didn't find. If its start was never reported, it never began."""
    workload_id, index = task
    if rank is None and grant.tasks[task] == "granted":
        return {
            "type": "lease.returned",
            "grant": grant.id,
            "workload": workload_id,
            "indexes": [index],
            "node": node.name,
        }
    reason = f"Its process was gone when the worker of node {node.name} started again."
    return lost_attempt(grant, task, node, rank, reason)
