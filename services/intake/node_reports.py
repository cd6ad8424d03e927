"""Turning a node's reports into facts. A stale one is dropped, so that each task has exactly one outcome."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import cast, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError, with_config

from ...events import log, reports
from ...events.errors import unknown
from ...events.ids import TaskId
from ...events.values.fields import Model, first_problem
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Grant
from ..placement.place import node_request_of
from .joins import check_protocol, facts_of_join

REPORT_TYPES: dict[str, type[reports.Report]] = {
    name: report_type
    for report_type in get_args(reports.Report)
    for name in get_args(get_type_hints(report_type)["type"])
}
_UNSTAMPED: log.Envelope = {}  # mypy lets `**report` make an event only beside the optional keys that it lacks.


def validated_report(name: str, event: object) -> reports.Report:
    """Check an event against the report type of that name."""
    if name == "node.joined" and isinstance(event, dict):
        check_protocol(event)
    try:
        return _validator(name)(event)
    except ValidationError as error:
        raise first_problem(error, get_type_hints(REPORT_TYPES[name])) from None


@cache
def _validator(name: str) -> Callable[[object], reports.Report]:
    return TypeAdapter(with_config(Model.model_config)(REPORT_TYPES[name])).validator.validate_python


def known_node(cluster: Cluster, name: str) -> Node:
    if name not in cluster.nodes.by_name:
        raise unknown("node", name, cluster.nodes.by_name)
    return cluster.nodes.by_name[name]


def facts_of_report(cluster: Cluster, report: reports.Report, incarnation: str) -> Iterable[log.Fact]:
    """Take each fact only once the one before it is folded."""
    if incarnation in cluster.nodes.silent:
        return _after_silence(cluster, report, incarnation)
    node = cluster.nodes.by_incarnation.get(incarnation)
    if node is None:
        return facts_of_join(cluster, report, incarnation) if report["type"] == "node.joined" else []
    match report["type"]:
        case "task.started" | "task.finished" | "lease.returned":
            return _about_tasks(cluster, report, node)
        case "bundle.prepared" | "bundle.refused":
            return _vote(cluster, report, node)
        case "node.left":
            return _left(node)
        case "node.cordoned":
            reason, drain = report.get("reason", ""), report.get("drain", False)
            return [{"type": "node.cordoned", "node": node.name, "by": "node", "reason": reason, "drain": drain}]
        case "node.uncordoned":
            return [{"type": "node.uncordoned", "node": node.name, "by": "node"}]
        case "node.gpus_occupied":
            return [{"type": "node.gpus_occupied", "node": node.name, "devices": report["devices"]}]
        case "node.gpus_failed":
            devices, reason = report["devices"], report["reason"]
            return [{"type": "node.gpus_failed", "node": node.name, "devices": devices, "reason": reason}]
        case "node.accounts_missing":
            return [{"type": "node.accounts_missing", "node": node.name, "users": report["users"]}]
        case "node.joined":  # A repeat.
            return []


def _left(node: Node) -> Iterator[log.Fact]:
    """A node that stops cleanly is cordoned before it is lost, so that work which is pinned to it waits."""
    if "node" not in node.cordons:
        yield {"type": "node.cordoned", "node": node.name, "by": "node", "reason": "Its worker left.", "drain": False}
    yield {"type": "node.lost", "node": node.name, "reason": "its worker was stopped"}


def _after_silence(cluster: Cluster, report: reports.Report, incarnation: str) -> Iterator[log.Fact]:
    """A report shows that its node is back, and may be about a task that is reinstated then."""
    yield {"type": "node.reachable", "node": cluster.nodes.silent[incarnation].name}
    yield from facts_of_report(cluster, report, incarnation)


def _vote(cluster: Cluster, report: reports.Vote, node: Node) -> list[log.Fact]:
    grant = cluster.grants.get(report["grant"])
    if grant is None or grant.awaiting_exit or not grant.shape.two_phase:
        return []
    bundles = []
    for number in report["bundles"]:
        placement = grant.placements[number] if number < len(grant.placements) else None
        if placement and placement.node is node and placement.phase == "placed":
            bundles.append(number)
    if not bundles:
        return []
    if report["type"] == "bundle.prepared":
        prepared: log.BundlesPrepared = {
            **_UNSTAMPED,
            **report,
            "workload": grant.workload,
            "bundles": bundles,
            "node": node.name,
        }
        return [prepared]
    refused: log.BundlesRefused = {
        **_UNSTAMPED,
        **report,
        "workload": grant.workload,
        "bundles": bundles,
        "node": node.name,
    }
    return [refused]


def _about_tasks(cluster: Cluster, report: reports.TaskReport, node: Node) -> list[log.Fact]:
    grant = cluster.grants.get(report["grant"])
    if grant is None or grant.id not in node.grants or not grant.launched:
        return []
    if grant.ranks is None:
        report.pop("rank", None)
    elif report.get("rank") not in grant.ranks:
        return []
    indexes = [index for index in dict.fromkeys(report["indexes"]) if (report["workload"], index) in grant.tasks]
    if report["type"] == "task.started" and report.pop("adopted", False):  # Each start is logged once.
        indexes = [index for index in indexes if grant.tasks[report["workload"], index] == "granted"]
    if not indexes:
        return []
    if report["type"] == "task.started":
        return [cast("log.TaskStarted", {**report, "indexes": indexes, "node": node.name})]
    if report["type"] == "task.finished" and not _is_for_another_node(cluster, report, grant, node):
        finished: log.TaskFinished = {**_UNSTAMPED, **report, "indexes": indexes, "node": node.name}
        return _with_requeued(finished, set(grant.requeued_tasks)) if grant.requeued_tasks else [finished]
    workload = report["workload"]
    if grant.ranks is not None:  # A gang can't take one rank back, as the others may run.
        finished = {
            "type": "task.finished",
            "grant": grant.id,
            "workload": workload,
            "indexes": indexes,
            "node": node.name,
            "rank": report["rank"],
            "exit_code": None,
            "ending": "stopped",
        }
        return [finished]
    return [{"type": "lease.returned", "grant": grant.id, "workload": workload, "indexes": indexes, "node": node.name}]


def _is_for_another_node(cluster: Cluster, report: reports.Finished, grant: Grant, node: Node) -> bool:
    """Whether a task failed to start on a node that is now known to lack its owner, and so counts as returned."""
    return (
        report.get("ending") == "unstartable"
        and node.name in cluster.nodes.missing_accounts
        and grant.ranks is None
        and "group" not in grant.shape.requirements
        and node.name in node_request_of(cluster, grant.shape, grant.flavors).shunned
    )


def _with_requeued(finished: log.TaskFinished, tasks: set[TaskId]) -> list[log.Fact]:
    """Count a requeued task as stopped however it ended, as it may exit before its node has the order to stop it.

    The other tasks of its lease keep the ending that they had.
    """
    workload, indexes = finished["workload"], finished["indexes"]
    if not (named := [index for index in indexes if (workload, index) in tasks]):
        return [finished]
    requeued: log.TaskFinished = {**finished, "indexes": named, "ending": "stopped"}
    if named == indexes:
        return [requeued]
    others: log.TaskFinished = {**finished, "indexes": [index for index in indexes if (workload, index) not in tasks]}
    requeued.pop("used", None)  # It is a total, which must count once.
    if "seconds" in finished:
        requeued["seconds"] = finished["seconds"] * len(named) / len(indexes)
        others["seconds"] = finished["seconds"] - requeued["seconds"]
    return [requeued, others]
