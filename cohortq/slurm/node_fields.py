"""What can be shown of partitions and nodes, in `sinfo` and `scontrol show`. Every partition has all nodes."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from ..events.values.hostlists import format_hostlist
from ..projections.views.records import NodeRecord, QueueRecord
from .columns import columns_by_name
from .constraints import features_of
from .environment import default_partition
from .notation import MEBIBYTE, format_clock

# Each state of a node, and its abbreviation, in the order in which sinfo lists them.
NODE_STATES = {
    "down*": "down*",
    "draining": "drng",
    "drained": "drain",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
}


class Partition(NamedTuple):
    name: str
    queue: QueueRecord | None  # None for the default queue of a cluster that has declared none, and had no job.

    @property
    def is_default(self) -> bool:
        return self.name == default_partition()

    @property
    def is_up(self) -> bool:
        return not (self.queue and self.queue["inactive"])

    def time(self, key: str, otherwise: str, *, brief: bool = True) -> str:
        seconds = self.queue.get(key) if self.queue else None
        return format_clock(seconds, brief=brief) if isinstance(seconds, int | float) else otherwise


def partitions_of(queues: Sequence[QueueRecord]) -> list[Partition]:
    named = [Partition(name, queue) for queue in queues for name in (queue["name"], *queue["local_queues"])]
    return sorted({each.name: each for each in named}.values(), key=lambda each: each.name) or [
        Partition("default", None)
    ]


def node_state(node: NodeRecord) -> str:
    if node["state"] in ("dead", "unreachable"):
        return "down*"
    if node["state"] == "cordoned":
        return "draining" if node["running"] else "drained"
    return "idle" if not node["running"] else "mixed" if node["free"].get("cpu") else "allocated"


def capacity(node: NodeRecord, resource: str) -> int:
    """In whole CPUs or GPUs, or in mebibytes."""
    return int(node["capacity"].get(resource, 0) // (MEBIBYTE if resource == "memory" else 1))


def allocated(node: NodeRecord, resource: str) -> int:
    taken = node["capacity"].get(resource, 0) - node["free"].get(resource, 0) if node["running"] else 0
    return ceil(taken / (MEBIBYTE if resource == "memory" else 1))


def features_text(node: NodeRecord) -> str:
    return ",".join(features_of(node)) or "(null)"


def gres_text(node: NodeRecord, amount: Callable[[NodeRecord, str], int] = capacity) -> str:
    generic = (name for name in node["capacity"] if name not in ("cpu", "memory", "pods") and capacity(node, name))
    return ",".join(f"{name}:{amount(node, name)}" for name in generic) or "(null)"


class NodeGroup(NamedTuple):
    """One line of sinfo: nodes that don't differ in anything that the line shows."""

    partition: Partition
    nodes: list[NodeRecord]


def _counts(nodes: list[NodeRecord], busy: Callable[[NodeRecord], int], size: Callable[[NodeRecord], int]) -> list[int]:
    """How many nodes or CPUs are allocated, idle, and out of service, and their total."""
    taken, total = sum(map(busy, nodes)), sum(map(size, nodes))
    idle = sum(size(node) - busy(node) for node in nodes if node["state"] == "ready")
    return [taken, idle, total - taken - idle, total]


def _node_counts(group: NodeGroup, shown: int) -> str:
    return "/".join(map(str, _counts(group.nodes, lambda node: bool(node["running"]), lambda _: 1)[:shown]))


def _cpu_counts(group: NodeGroup) -> str:
    counts = _counts(group.nodes, lambda node: allocated(node, "cpu"), lambda node: capacity(node, "cpu"))
    return "/".join(map(str, counts))


def _of_node(text: Callable[[NodeRecord], object]) -> Callable[[NodeGroup], str]:
    return lambda group: str(text(group.nodes[0])) if group.nodes else "n/a"


def _size(amount: Callable[[NodeRecord], int], unlike: str = "{0}+", alike: str = "{0}") -> Callable[[NodeGroup], str]:
    """A column that fills one of the two forms with the least and the greatest amount of a line's nodes."""

    def text(group: NodeGroup) -> str:
        if not (amounts := set(map(amount, group.nodes))):
            return "n/a"
        return (unlike if len(amounts) > 1 else alike).format(min(amounts), max(amounts))

    return text


# The columns that sum up a line's nodes.
SUMMARIES = columns_by_name(
    [
        ("NODES D Nodes", lambda group: str(len(group.nodes))),
        ("NODELIST N NodeList", lambda group: format_hostlist(node["name"] for node in group.nodes)),
        ("NODES(A/I) A NodeAI", lambda group: _node_counts(group, 2)),
        ("NODES(A/I/O/T) F NodeAIOT", lambda group: _node_counts(group, 4)),
        ("CPUS(A/I/O/T) C CPUsState", _cpu_counts),
    ]
)
# These sum them up too, unless --exact gives each size a line.
SIZES = columns_by_name(
    [
        ("CPUS c CPUs", _size(lambda node: capacity(node, "cpu"))),
        ("SOCKETS X Sockets", _size(lambda node: capacity(node, "cpu"))),
        ("S:C:T z SocketCoreThread", _size(lambda node: capacity(node, "cpu"), "{0}+:1:1", "{0}:1:1")),
        ("MEMORY m Memory", _size(lambda node: capacity(node, "memory"))),
        ("FREE_MEM e FreeMem", _size(lambda node: capacity(node, "memory") - allocated(node, "memory"), "{0}-{1}")),
    ]
)
NODE_COLUMNS = SUMMARIES | SIZES
NODE_COLUMNS |= columns_by_name(
    [
        ("PARTITION P Partition", lambda group: group.partition.name + "*" * group.partition.is_default),
        ("PARTITION R PartitionName", lambda group: group.partition.name),
        ("AVAIL a Available", lambda group: "up" if group.partition.is_up else "down"),
        ("TIMELIMIT l Time", lambda group: group.partition.time("max_time_s", "infinite")),
        ("DEFAULTTIME L DefaultTime", lambda group: group.partition.time("default_time_s", "n/a")),
        ("STATE T StateLong", _of_node(node_state)),
        ("STATE t StateCompact", _of_node(lambda node: NODE_STATES[node_state(node)])),
        (
            "REASON E Reason",
            _of_node(lambda node: node["reason"] or ("Not responding" if "*" in node_state(node) else "none")),
        ),
        ("HOSTNAMES n NodeHost", _of_node(lambda node: node["name"])),
        ("NODE_ADDR o NodeAddr", _of_node(lambda node: node["address"])),
        ("ALLOCMEM AllocMem", _of_node(lambda node: allocated(node, "memory"))),
        ("GRES G Gres", _of_node(gres_text)),
        ("GRES_USED GresUsed", _of_node(lambda node: gres_text(node, allocated))),
        ("AVAIL_FEATURES f Features", _of_node(features_text)),
        ("ACTIVE_FEATURES b Features_Act", _of_node(features_text)),
        # These have the value that Slurm shows where nothing is configured or known.
        ("CORES Y Cores", lambda _: "1"),
        ("THREADS Z Threads", lambda _: "1"),
        ("CPU_LOAD O CPUsLoad", lambda _: "N/A"),
        ("TMP_DISK d Disk", lambda _: "0"),
        ("WEIGHT w Weight", lambda _: "1"),
        ("PRIO_TIER p PriorityTier", lambda _: "1"),
        ("JOB_SIZE s Size", lambda _: "1-infinite"),
        ("ROOT r Root", lambda _: "no"),
        ("OVERSUBSCRIBE h OverSubscribe", lambda _: "NO"),
        ("GROUPS g Groups", lambda _: "all"),
        ("USER u User", lambda _: "Unknown"),
        ("TIMESTAMP H Timestamp", lambda _: "Unknown"),
    ]
)
