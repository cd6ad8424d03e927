"""Slurm's ways to choose nodes, as cohortq's selector and affinity. A node's features are its labels."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..events.errors import Refused
from ..events.values.hostlists import parse_hostlist
from .allocation import gpu_requests
from .command_line import SlurmOptions

if TYPE_CHECKING:
    from ..projections.views.records import NodeRecord

WantedLabels = dict[str, list[str]]
ReadNodes = Callable[[], Sequence["NodeRecord"]]

GPU_MODEL = "gpu-model"  # The label that a node gives itself.

_FEATURE = r"[^][()|&,*]+"
_EITHER = rf"{_FEATURE}(\|{_FEATURE})*"
_CLAUSE = rf"({_FEATURE}|\({_EITHER}\))"
_CONSTRAINT = re.compile(rf"{_EITHER}|{_CLAUSE}([&,]{_CLAUSE})*")


def features_of(node: "NodeRecord") -> dict[str, tuple[str, str]]:
    """A node's labels, by the feature that each stands for: `fast=true` is `fast`, and `arch=zen4` is `zen4`."""
    return {key if value in ("", "true") else value: (key, value) for key, value in node["labels"].items()}


def selector_of(options: SlurmOptions, nodes: ReadNodes) -> WantedLabels:
    """The labels that --constraint and a GPU's type ask for."""
    constraint = options.get("constraint", "")
    if constraint and not _CONSTRAINT.fullmatch(constraint):
        raise Refused(f"--constraint: {constraint[:80]!r} is not supported. Write such as a&b, a|b or (a|b)&c.")
    clauses = [("constraint", each.strip("()").split("|")) for each in re.split("[&,]", constraint) if each]
    clauses += [("gres", [request.model]) for request in gpu_requests(options) if request.model and request.amount]
    selector: WantedLabels = {}
    for option, alternatives in clauses:
        labels = {label for feature in alternatives for label in _labels_meant(feature, nodes())}
        if len(keys := {key for key, _ in labels}) != 1:
            problem = f"stands for several labels: {', '.join(sorted(keys))}" if keys else "is no label of any node"
            advice = "`sinfo -o '%N %f'` lists them, and KEY=VALUE names one."
            raise Refused(f"--{option}: {'|'.join(alternatives)[:80]!r} {problem}. {advice}")
        key, values = keys.pop(), sorted(value for _, value in labels)
        selector[key] = [value for value in values if value in selector.get(key, values)]
        if not selector[key]:
            raise Refused(f"--{option}: no node can have two values of the label {key}.")
    return selector


def _labels_meant(feature: str, nodes: Sequence["NodeRecord"]) -> set[tuple[str, str]]:
    """The labels that a feature stands for. A word of a GPU's model will do, as `a100` for `A100-SXM4-80GB`."""
    key, equals, value = feature.partition("=")
    if equals:
        return {(key, value)}
    word = re.compile(rf"(^|-){re.escape(feature.replace('_', '-'))}(-|$)", re.IGNORECASE)
    return {
        label
        for node in nodes
        for known, label in features_of(node).items()
        if known == feature or (label[0] == GPU_MODEL and word.search(known))
    }


def allowed_nodes(options: SlurmOptions, selector: WantedLabels, nodes: Sequence["NodeRecord"]) -> list["NodeRecord"]:
    """The living nodes that have the labels, and that --nodelist and --exclude allow."""
    listed, excluded = (parse_hostlist(options.get(name, "")) for name in ("nodelist", "exclude"))
    return [
        node
        for node in nodes
        if node["state"] != "dead"
        and (node["name"] in listed or not listed)
        and node["name"] not in excluded
        and all(node["labels"].get(key) in values for key, values in selector.items())
    ]


def only_node(options: SlurmOptions, node_count: int, nodes: ReadNodes) -> str | None:
    """The node that --nodelist, or else --exclude, leaves a job. None if they leave it all the nodes that it needs."""
    listed, excluded = (parse_hostlist(options.get(name, "")) for name in ("nodelist", "exclude"))
    if not listed and not excluded:
        return None
    known = [node["name"] for node in nodes() if node["state"] != "dead"]
    allowed = [name for name in listed or known if name not in excluded]
    if len(allowed) == 1 == node_count:
        return allowed[0]
    if set(allowed) >= set(known):
        return None
    raise Refused(
        f"--{'nodelist' if listed else 'exclude'} is supported only where it leaves one node, or all. "
        "Give the nodes a label, and ask for that with --constraint."
    )
