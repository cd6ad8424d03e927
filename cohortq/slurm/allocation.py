"""How many nodes a job asks for, and what it asks of each."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from ..events import limits
from ..events.errors import Refused
from ..events.values.hostlists import parse_hostlist
from .command_line import SlurmOptions
from .job_options import Gres, parse_gpus, parse_gres, parse_node_count
from .notation import MEBIBYTE, parse_mebibytes

if TYPE_CHECKING:
    from ..projections.views.records import NodeRecord

# Tells `srun` the share of each of its job's nodes. Slurm's own variables won't do, as tools change and remove them.
ALLOCATION_VARIABLE = "COHORTQ_ALLOCATION"


class NodeShare(NamedTuple):
    """What a job has on one node."""

    tasks: int
    cpus: int
    gpus: int
    mebibytes: int = 0  # With none, its memory is neither set aside nor limited.

    def fits(self, node: "NodeRecord") -> bool:
        wanted = {"cpu": self.cpus, "gpu": self.gpus, "memory": self.mebibytes * MEBIBYTE}
        return all(node["capacity"].get(resource, 0) >= amount for resource, amount in wanted.items())


def format_allocation(shares: Sequence[NodeShare]) -> str:
    return ",".join(f"{share.tasks}:{share.cpus}:{share.gpus}" for share in shares)


def parse_allocation(written: str) -> list[NodeShare]:
    return [NodeShare(*map(int, share.split(":"))) for share in written.split(",")]


def count_of(options: SlurmOptions, name: str) -> int:
    """The value of an option that is a number of things, or 0 if it is absent."""
    if name not in options:
        return 0
    return parse_node_count(options[name]) if name == "nodes" else int(options[name].rpartition(":")[2])


def gpu_requests(options: SlurmOptions) -> list[Gres]:
    """Each request for GPUs, whether it is for the job, a node or a task."""
    requests = [parse_gpus(options[name]) for name in ("gpus", "gpus-per-node", "gpus-per-task") if name in options]
    return requests + [each for each in parse_gres(options.get("gres", "")) if each.name == "gpu"]


def gpus_per_node(options: SlurmOptions) -> int:
    in_gres = sum(each.amount for each in parse_gres(options.get("gres", "")) if each.name == "gpu")
    return count_of(options, "gpus-per-node") or in_gres


def evenly(total: int, parts: int) -> list[int]:
    """Split a number into parts that differ by one at most, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def allocate(
    options: SlurmOptions, fixed: Mapping[str, int], nodes: Callable[[], Sequence["NodeRecord"]]
) -> list[NodeShare]:
    """The job's share of each node. `fixed` has the `cpu` and `gpu` of each node, where a flag has set them.

    Only for options that depend on the size of the nodes is `nodes` called, for those that the job may run on.
    """
    if len(given := options.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}) > 1:
        raise Refused(f"--{' and --'.join(sorted(given))} contradict each other. Give one.")
    shares = _shares(options, fixed, _node_count(options, fixed, nodes))
    if "exclusive" not in options or "cpu" in fixed:
        return shares
    # No other job fits beside one that has all the CPUs of a node, and only the largest nodes can give this many.
    cpus = max((int(node["capacity"].get("cpu", 0)) for node in nodes() if shares[0].fits(node)), default=0)
    if not cpus:
        raise Refused("--exclusive: no node that has joined is large enough for the job, so its size can't be told.")
    return [share._replace(cpus=cpus) for share in shares]


def _node_count(options: SlurmOptions, fixed: Mapping[str, int], nodes: Callable[[], Sequence["NodeRecord"]]) -> int:
    """The number that was asked for, or else the fewest of the cluster's nodes that could hold the job."""
    tasks, per_node = count_of(options, "ntasks"), count_of(options, "ntasks-per-node")
    asked = max(count_of(options, "nodes"), len(parse_hostlist(options.get("nodelist", ""))))
    if count := asked or (ceil(tasks / per_node) if per_node else 0):
        if count > limits.BUNDLES:
            raise Refused(f"The job would have {count:,} nodes, and the limit is {limits.BUNDLES:,}.")
        return min(count, tasks or count)
    if (most := tasks or count_of(options, "gpus")) > 1:
        known = nodes()
        for count in range(1, min(most, len(known)) + 1):
            if sum(map(_shares(options, fixed, count)[0].fits, known)) >= count:
                return count
    return 1


def _shares(options: SlurmOptions, fixed: Mapping[str, int], node_count: int) -> list[NodeShare]:
    def count(name: str) -> int:
        return count_of(options, name)

    def size(name: str) -> int:
        return parse_mebibytes(options.get(name, "0"))

    if count("ntasks") > count("ntasks-per-node") * node_count > 0:
        raise Refused(f"--ntasks: {count('ntasks')} tasks don't fit {node_count} node(s) by --ntasks-per-node.")
    shares = []
    for tasks, gpus in zip(evenly(count("ntasks"), node_count), evenly(count("gpus"), node_count), strict=True):
        gpus = gpus or gpus_per_node(options)
        by_gpus = gpus * count("ntasks-per-gpu") or (count("gpus-per-task") and gpus // count("gpus-per-task"))
        tasks = tasks or count("ntasks-per-node") or by_gpus or 1
        by_tasks = tasks * count("gpus-per-task") or (count("ntasks-per-gpu") and ceil(tasks / count("ntasks-per-gpu")))
        gpus = fixed.get("gpu", max(gpus, by_tasks))
        cpus = gpus * count("cpus-per-gpu") or (count("cpus-per-task") or 1) * (1 if "overcommit" in options else tasks)
        cpus = fixed.get("cpu", max(cpus, count("mincpus")))
        shares.append(
            NodeShare(tasks, cpus, gpus, size("mem") or size("mem-per-cpu") * cpus or size("mem-per-gpu") * gpus)
        )
    return shares
