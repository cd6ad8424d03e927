"""The page Nodes."""

from collections.abc import Iterator, Mapping

from ....projections.views.records import NodeRecord, WorkloadRecord
from ..query import Query
from .jobs import listed_job, texts_of_name

NODES_SHOWN = 200


def list_nodes(query: Query) -> dict[str, object]:
    """The nodes that match, and by id, the jobs that have their GPUs."""
    with query.source.views(query.moment) as views:
        nodes = views.nodes()
        holders = views.records(list({job for node in nodes for job in _holders(node)}))
        jobs: dict[str, WorkloadRecord] = {record["id"]: record for record in holders}
        found = [node for node in nodes if query.finds(_texts(node, jobs))]
        shown = {job: listed_job(jobs[job]) for node in found[:NODES_SHOWN] for job in _holders(node) if job in jobs}
    return {"nodes": found[:NODES_SHOWN], "total": len(found), "jobs": shown}


def _holders(node: NodeRecord) -> list[str]:
    return [job for gpu in node["gpus"] for job in gpu["jobs"]]


def _texts(node: NodeRecord, jobs: Mapping[str, WorkloadRecord]) -> Iterator[str | None]:
    yield from (node["name"], node["state"], node["reason"], node.get("gpu_fault"), node.get("only_for"))
    yield from node["capacity"]
    yield node["death"]["reason"] if "death" in node else None
    yield from (f"{key}={value}" for key, value in node["labels"].items())
    yield from (f"taint {taint['key']}={taint['value']}:{taint['effect']}" for taint in node["taints"])
    yield from (f"maintenance {window['reason']}" for window in node.get("maintenance", ()))
    yield from ("occupied" for gpu in node["gpus"] if gpu["occupied"])
    for record in filter(None, map(jobs.get, _holders(node))):
        yield from texts_of_name(record)
