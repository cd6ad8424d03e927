"""The environment that a job gets."""

import os
import sys
import time

from ....events.orders import StartOrder
from ....events.values.amounts import MILLI
from ....events.values.arrays import task_number
from ....events.values.hostlists import format_hostlist
from ....services.node.instructions import Task
from ...access.unix_users import UnixAccount

_FROM_NODE = ("PATH", "HOME", "USER", "LOGNAME", "LANG")  # Nothing else of the worker's: its COHORTQ_URL is a secret.


def slot_environment(order: StartOrder, node: str, gpu_ids: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """What a slot's tasks get unless their submitter says otherwise, and what they get in any case."""
    defaults = {name: os.environ[name] for name in _FROM_NODE if name in os.environ}
    defaults["OMP_NUM_THREADS"] = str(max(1, order["amounts"].get("cpu", 0) // MILLI))
    if "queue" in order:
        defaults["COHORTQ_QUEUE"] = order["queue"]
    defaults["PYTHONUNBUFFERED"] = "1"  # Or Python, seeing no terminal, would hold lines back, and a stop lose them.
    fixed = {
        "COHORTQ_NODE": node,
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order. CUDA's own puts the fastest first.
    }
    if (gang := order.get("gang")) and "batch" in order["tasks"][0]["program"]:
        fixed["COHORTQ_RANK"] = str(gang["rank"])  # Its script tells torchrun the rest, as it does under Slurm.
    elif gang:
        processes = max(1, len(gpu_ids))
        defaults["OMP_NUM_THREADS"] = str(max(1, int(defaults["OMP_NUM_THREADS"]) // processes))
        fixed |= {
            "COHORTQ_RANK": str(gang["rank"]),
            "PET_NNODES": str(gang["size"]),
            "PET_NPROC_PER_NODE": str(processes),
            "PET_NODE_RANK": str(gang["rank"]),
            "PET_MASTER_ADDR": gang["address"],
            "PET_MASTER_PORT": str(gang["port"]),
        }
    return defaults, fixed


def owners_environment(account: UnixAccount) -> tuple[dict[str, str], dict[str, str]]:
    """For work that runs as its owner: what it gets unless it inherits another value, and unless it is given one.

    An inherited HOME may be that of a laptop, or of an admin who submitted the job for its owner.
    """
    path = f"/usr/local/bin:/usr/bin:/bin:{os.path.dirname(sys.executable)}"  # The last has `cohortq`.
    return {"PATH": path}, {"HOME": account.home, "USER": account.name, "LOGNAME": account.name, "SHELL": account.shell}


def task_environment(task: Task) -> dict[str, str]:
    """The variables that tell a task which one it is."""
    return {"COHORTQ_JOB": task.workload, "COHORTQ_INDEX": str(task.number), "COHORTQ_ATTEMPT": str(task.attempt)}


def batch_environment(order: StartOrder, task: Task, node: str) -> dict[str, str]:
    """Those of Slurm's variables that are known only when a batch job starts. Its submitter has set the others."""
    in_array = task.program["batch"] == "array"
    job_id = str(task_number(task.workload, task.number)) if in_array else task.workload
    nodes = format_hostlist(order["gang"].get("nodes", [node])) if "gang" in order else node
    variables = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), job_id),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), nodes),
        "SLURMD_NODENAME": node,
        "SLURM_LAUNCH_NODE_IPADDR": order["gang"]["address"] if "gang" in order else "127.0.0.1",
        "SLURM_JOB_START_TIME": str(int(time.time())),
    }
    if in_array:
        variables |= {"SLURM_ARRAY_JOB_ID": task.workload, "SLURM_ARRAY_TASK_ID": str(task.number)}
    if task.attempt > 1:
        variables["SLURM_RESTART_COUNT"] = str(task.attempt - 1)
    if order["devices"]:
        variables["SLURM_JOB_GPUS"] = ",".join(map(str, order["devices"]))
    return variables


def only_holds_node(order: StartOrder, task: Task) -> bool:
    """Whether it is one of a batch job's later ranks. Those run nothing of their own, but keep room for `srun`."""
    return "gang" in order and order["gang"]["rank"] > 0 and "batch" in task.program
