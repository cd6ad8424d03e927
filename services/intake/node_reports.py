"""Turning a node's reports into facts. A stale one is dropped, so that each task has exactly one outcome."""

from typing import Any

from ...events import log, reports
from ...events.errors import unknown
from ...events.ids import GrantId
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node


def known_node(cluster: Cluster, name: str) -> Node:
    if name not in cluster.nodes.by_name:
        raise unknown("node", name, cluster.nodes.by_name)
    return cluster.nodes.by_name[name]


def facts_of_report(cluster: Cluster, report: reports.Report, incarnation: str) -> list[log.Event]:
    node = cluster.nodes.by_incarnation.get(incarnation)
    if node is None:
        return _joined(cluster, report, incarnation) if isinstance(report, reports.Join) else []
    match report:
        case reports.TaskReport():
            return _about_tasks(cluster, report, node)
        case reports.Vote():
            return _vote(cluster, report, node)
        case reports.Left():
            return [{"type": "node.lost", "node": node.name, "reason": "its worker was stopped"}]
        case reports.Unfit(type="node.cordoned"):
            return [{"type": "node.cordoned", "node": node.name, "by": "node", "reason": report.reason, "drain": False}]
        case reports.Unfit():
            return [{"type": "node.uncordoned", "node": node.name, "by": "node"}]
        case reports.GpusOccupied():
            return [{"type": "node.gpus_occupied", "node": node.name, "devices": report.devices}]
    return []


def _joined(cluster: Cluster, report: reports.Join, incarnation: str) -> list[log.Event]:
    joined: log.NodeJoined = {
        "type": "node.joined",
        "node": report.node,
        "incarnation": incarnation,
        "address": report.address,
        "capacity": report.resources,
        "labels": report.labels,
        "taints": [taint.logged() for taint in report.taints],
    }
    if (earlier := cluster.nodes.by_name.get(report.node)) and earlier.alive:
        return [{"type": "node.lost", "node": report.node, "reason": "its worker started again"}, joined]
    return [joined]


def _vote(cluster: Cluster, report: reports.Vote, node: Node) -> list[log.Event]:
    grant = cluster.grants.get(GrantId(report.grant))
    if grant is None or grant.awaiting_exit or not grant.shape.two_phase:
        return []
    placements = ((number, grant.placements[number]) for number in report.bundles if number < len(grant.placements))
    bundles = [
        number
        for number, placement in placements
        if placement and placement.node is node and placement.phase == "placed"
    ]
    return [_as_fact(report, workload=grant.workload, bundles=bundles, node=node.name)] if bundles else []


def _as_fact(report: reports.Report, **checked: object) -> Any:
    return {name: value for name, value in vars(report).items() if value is not None or name == "exit_code"} | checked


def _about_tasks(cluster: Cluster, report: reports.TaskReport, node: Node) -> list[log.Event]:
    grant = cluster.grants.get(GrantId(report.grant))
    if grant is None or grant.id not in node.grants or not grant.launched:
        return []
    indexes = [index for index in dict.fromkeys(report.indexes) if (report.workload, index) in grant.tasks]
    fact = _as_fact(report, indexes=indexes, node=node.name)
    if grant.ranks is None:
        fact.pop("rank", None)
    elif report.rank not in grant.ranks:
        return []
    elif isinstance(report, reports.Returned):
        fact |= {"type": "task.finished", "exit_code": None, "ending": "stopped"}
    return [fact] if indexes else []
