"""Where the tasks of one `srun` go among its job's nodes, and the variables that each gets."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from ..events.errors import Refused
from ..events.values.hostlists import format_hostlist, parse_hostlist
from .allocation import NodeShare, count_of, gpus_per_node
from .command_line import SlurmOptions
from .notation import format_counts

_UNBOUNDED = 1 << 30


class StepRequest(NamedTuple):
    """What an `srun` asks for."""

    tasks: int
    node_count: int
    ranks: list[int]  # Those of the job's nodes that it may use.
    most_per_node: int
    cpus_per_task: int  # With none, any number of tasks may share a CPU.
    gpus_per_task: int
    gpus_per_node: int | None  # If neither is set, its tasks see all the GPUs of the job.

    def gpus_for(self, tasks: int) -> int:
        return tasks * self.gpus_per_task or self.gpus_per_node or 0


class Placement(NamedTuple):
    """Where a step goes. Both are by the rank of each node in the job."""

    counts: dict[int, int]  # Of its tasks.
    gpus: dict[int, list[int]]  # Their places among the job's GPUs on that node.


class StepTask(NamedTuple):
    number: int
    rank: int  # That of its node in the job.
    node: str
    variables: dict[str, str]
    gpus: list[int] | None  # Their places among the job's GPUs on its node. None for all.


def read_step(
    options: SlurmOptions, shares: Sequence[NodeShare], names: Sequence[str], environment: Mapping[str, str]
) -> StepRequest:
    """What the options ask for. As in Slurm, the job's variables stand in for those that are absent."""

    def inherited(variable: str) -> int:
        return int(value) if (value := environment.get(variable, "").rpartition(":")[2]).isdecimal() else 0

    listed, excluded = (parse_hostlist(options.get(name, "")) for name in ("nodelist", "exclude"))
    if strangers := [name for name in listed if name not in names]:
        raise Refused(f"--nodelist: {strangers[0]} is not one of the job's nodes, {format_hostlist(names)}.")
    ranks = [rank for rank, name in enumerate(names) if name in (listed or names) and name not in excluded]
    ranks = ranks[count_of(options, "relative") :]
    if (node_count := count_of(options, "nodes") or len(ranks)) > len(ranks) or not ranks:
        raise Refused(f"Only allocated {len(ranks)} nodes asked for {node_count or 1}")
    per_node = count_of(options, "ntasks-per-node")
    tasks = count_of(options, "ntasks") or per_node * node_count
    if not tasks:
        tasks = inherited("SLURM_NTASKS") or sum(share.tasks for share in shares[:node_count])
        tasks = min(tasks, inherited("SLURM_NTASKS_PER_NODE") * node_count or tasks)
    if per_node and "nodes" not in options:
        node_count = min(node_count, ceil(tasks / per_node))
    node_count = min(node_count, tasks)
    own_gpus = gpus_per_node(options) or ceil(count_of(options, "gpus") / node_count)
    sets_gpus = bool(options.keys() & {"gres", "gpus", "gpus-per-node"})
    cpus = count_of(options, "cpus-per-task") or count_of(options, "cpus-per-gpu") * own_gpus * node_count // tasks
    if not cpus:  # The job's own number is only a default, so it gives way to a step with more tasks.
        cpus = max(1, min(inherited("SLURM_CPUS_PER_TASK"), sum(shares[rank].cpus for rank in ranks) // tasks))
    shares_cpus = "overcommit" in options or any(share.tasks > share.cpus for share in shares)
    return StepRequest(
        tasks,
        node_count,
        ranks,
        most_per_node=per_node or _UNBOUNDED,
        cpus_per_task=0 if shares_cpus else cpus,
        gpus_per_task=count_of(options, "gpus-per-task") or (0 if sets_gpus else inherited("SLURM_GPUS_PER_TASK")),
        gpus_per_node=own_gpus if sets_gpus else None,
    )


def spread(step: StepRequest, free: Mapping[int, tuple[int, int]]) -> dict[int, int] | None:
    """How many tasks go on each rank, given the CPUs and GPUs that are free there. None if they don't fit."""

    def room(rank: int) -> int:
        cpus, gpus = free[rank]
        by_cpus = cpus // step.cpus_per_task if step.cpus_per_task else _UNBOUNDED
        by_gpus = gpus // step.gpus_per_task if step.gpus_per_task else _UNBOUNDED * (gpus >= step.gpus_for(1))
        return min(by_cpus, by_gpus, step.most_per_node, step.tasks)

    rooms = {rank: room(rank) for rank in sorted(sorted(step.ranks, key=room, reverse=True)[: step.node_count])}
    if not all(rooms.values()) or sum(rooms.values()) < step.tasks:
        return None
    counts = dict.fromkeys(rooms, 0)
    for _ in range(step.tasks):
        counts[min(counts, key=lambda rank: (counts[rank] == rooms[rank], counts[rank]))] += 1
    return counts


def step_tasks(step: StepRequest, number: int, placement: Placement, names: Sequence[str]) -> list[StepTask]:
    """The tasks of the step with this number. Those of one node are numbered in a row."""
    counts, gpus = placement
    tasks: list[StepTask] = []
    shared = step_variables(number, list(counts.values()))
    shared["SLURM_STEP_NODELIST"] = format_hostlist(names[rank] for rank in counts)
    for place, (rank, count) in enumerate(counts.items()):
        numbers = range(len(tasks), len(tasks) + count)
        for local, task in enumerate(numbers):
            variables = shared | {
                "SLURM_PROCID": str(task),
                "SLURM_LOCALID": str(local),
                "SLURM_NODEID": str(place),
                "SLURM_GTIDS": ",".join(map(str, numbers)),
                "SLURMD_NODENAME": names[rank],
            }
            own = gpus[rank][local * step.gpus_per_task :][: step.gpus_per_task or None]
            sees_all = not step.gpus_per_task and step.gpus_per_node is None
            tasks.append(StepTask(task, rank, names[rank], variables, None if sees_all else own))
    return tasks


def step_variables(number: int, counts: list[int]) -> dict[str, str]:
    """What all the tasks of a step are told. `counts` has the number of them on each of its nodes."""
    return {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), str(number)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(sum(counts))),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), str(len(counts))),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), format_counts(counts)),
    }
