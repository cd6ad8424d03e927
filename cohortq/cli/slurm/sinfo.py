"""`sinfo`: partitions and nodes."""

import os
import time

from ...events.errors import Refused
from ...events.values.hostlists import parse_hostlist
from ...projections.views.records import NodeRecord
from ...slurm.columns import Column, chosen_columns, sort_rows, table_lines
from ...slurm.command_line import Option, OptionTable, SlurmOptions, comma_list
from ...slurm.node_fields import (
    NODE_COLUMNS,
    NODE_STATES,
    SIZES,
    SUMMARIES,
    NodeGroup,
    Partition,
    node_state,
    partitions_of,
)
from ..render.terminal import say
from .lookup import open_views
from .usage import read_arguments

# The states that --states may name, and those of ours that each covers.
_COVERED = {name.rstrip("*"): {state} for state, short in NODE_STATES.items() for name in (state, short)} | {
    "drain": {"draining", "drained"},
    "alloc": {"allocated", "mixed"},
    "allocated": {"allocated", "mixed"},
    "no_respond": {"down*"},
    "all": set(NODE_STATES),
    **{never: set() for never in ("comp", "completing", "fail", "future", "maint", "resv", "reserved", "unknown")},
}
_OPTIONS = OptionTable(
    Option("--help --usage"),
    Option("-V --version"),
    Option("-p --partition="),
    Option("-n --nodes=", parse_hostlist),
    Option("-t --states="),
    Option("-r --responding"),
    Option("-d --dead"),
    Option("-M --clusters="),
    Option("-a --all"),
    Option("-e --exact"),
    Option("-N --Node"),
    Option("-l --long"),
    Option("-s --summarize"),
    Option("-R --list-reasons"),
    Option("-h --noheader"),
    Option("-o --format="),
    Option("-O --Format="),
    Option("--noconvert"),
    Option("-S --sort="),
    Option("--json --yaml", lacking="Use `cohortq nodes --json`."),
)


def sinfo(words: list[str]) -> int:
    options, _ = read_arguments("sinfo [OPTION…]", _OPTIONS, words)
    views = open_views(options)
    wanted = comma_list(options.get("partition", ""))
    partitions = [each for each in partitions_of(views.queues()) if not wanted or each.name in wanted]
    nodes = _chosen_nodes(views.nodes(), options)
    columns = chosen_columns(
        options, os.environ.get("SINFO_FORMAT") or _format(options, partitions, nodes), NODE_COLUMNS
    )
    groups = _groups(partitions, nodes, columns, options)
    if "sort" in options:
        sort_rows(groups, options["sort"], NODE_COLUMNS)
    lines = [f"CLUSTER: {views.link.keys.cluster}"] if "clusters" in options else []
    if "long" in options and "noheader" not in options:
        lines.append(time.strftime("%a %b %d %H:%M:%S %Y"))
    if lines := [*lines, *table_lines(columns, groups, options)]:
        say("\n".join(lines))
    return 0


def _chosen_nodes(nodes: list[NodeRecord], options: SlurmOptions) -> list[NodeRecord]:
    names = comma_list(options.get("states", "down,drain" if "list-reasons" in options else "all").lower())
    if unknown := [name for name in names if name not in _COVERED]:
        raise Refused(f"--states: {unknown[0][:80]!r} is not supported. The states are {', '.join(_COVERED)}.")
    states = {state for name in names for state in _COVERED[name]}
    if "responding" in options:
        states -= {"down*"}
    if "dead" in options:
        states &= {"down*"}
    listed = set(parse_hostlist(options.get("nodes", "")))
    chosen = [node for node in nodes if node_state(node) in states and (not listed or node["name"] in listed)]
    return sorted(chosen, key=lambda node: (len(node["name"]), node["name"]))


def _format(options: SlurmOptions, partitions: list[Partition], nodes: list[NodeRecord]) -> str:
    partition = max([9, *(len(each.name) + 1 for each in partitions)])
    node = max([8, *(len(each["name"]) for each in nodes)]) + 1
    if "list-reasons" in options:
        return "%20E %9u %19H %N"
    if "Node" in options and "long" in options:
        return f"%{node}N %.6D %.{partition}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"
    if "Node" in options:
        return f"%{node}N %.6D %.{partition}P %6t"
    if "summarize" in options:
        return f"%{partition}P %.5a %.10l %.16F %N"
    if "long" in options:
        return f"%{partition}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
    return f"%{partition}P %.5a %.10l %.6D %.6t %N"


def _groups(
    partitions: list[Partition], nodes: list[NodeRecord], columns: list[Column[NodeGroup]], options: SlurmOptions
) -> list[NodeGroup]:
    """The lines: a node each with --Node, and otherwise all the nodes that the columns don't tell apart."""
    if "Node" in options:
        return [NodeGroup(partition, [node]) for node in nodes for partition in partitions]
    summaries = {column.text for column in (SUMMARIES if "exact" in options else SUMMARIES | SIZES).values()}
    shows_state = any(column.heading == "STATE" for column in columns)
    nodes = sorted(nodes, key=lambda node: list(NODE_STATES).index(node_state(node)) * shows_state)
    groups: dict[tuple[str, ...], tuple[Partition, dict[str, NodeRecord]]] = {}
    for partition in partitions:
        for alone in [[node] for node in nodes] or ([] if "list-reasons" in options else [[]]):
            shown = tuple(each.text(NodeGroup(partition, alone)) for each in columns if each.text not in summaries)
            groups.setdefault(shown, (partition, {}))[1].update({node["name"]: node for node in alone})
    return [NodeGroup(partition, list(alike.values())) for partition, alike in groups.values()]
