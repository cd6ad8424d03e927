"""What is to be different, as people write it: quota files, which may also have `nodes`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ....events.errors import Refused
from ....events.files.documents import Document
from ....events.files.manifests import quotas_in
from ....events.files.sections import Section, validated
from ....events.quota_specs import Quotas
from ....events.values.fields import Capacity, Labels, Name, Taints


class NodeSpec(Section):
    resources: Capacity
    labels: Labels | None = None
    taints: Taints | None = None


class _Nodes(Section):
    nodes: dict[Name, NodeSpec | None]


@dataclass(slots=True)
class Overrides:
    """Each object and node that is named here takes the place of the recorded one, from start to end."""

    quotas: Quotas = field(default_factory=Quotas)
    nodes: dict[str, NodeSpec | None] = field(default_factory=dict)  # None takes the node away.
    notices: list[str] = field(default_factory=list)


def overrides_in(documents: Iterable[Document]) -> Overrides:
    overrides, about_quotas = Overrides(), []
    for document in documents:
        if not (isinstance(document.value, dict) and "nodes" in document.value):
            about_quotas.append(document)
            continue
        rest = dict(document.value)
        with document.blamed():
            overrides.nodes |= validated(_Nodes, {"nodes": dict(_by_name(rest.pop("nodes")))}).nodes
        if rest:
            about_quotas.append(replace(document, value=rest))
    if about_quotas or not overrides.nodes:
        overrides.quotas, overrides.notices = quotas_in(about_quotas)
    return overrides


def _by_name(written: object) -> Iterator[tuple[object, object]]:
    """`n1: {cpu: 8}` is short for `n1: {resources: {cpu: 8}}`. A list of nodes with `name`, as in scenarios, is too."""
    if isinstance(written, dict):
        for name, node in written.items():
            yield name, {"resources": node} if isinstance(node, dict) and "resources" not in node else node
    elif isinstance(written, list) and all(isinstance(node, dict) and "name" in node for node in written):
        for node in written:
            yield str(node["name"]), {key: value for key, value in node.items() if key != "name"}
    else:
        raise Refused("nodes: write each node's name and resources, such as `n1: {cpu: 8, gpu: 2}`.")
