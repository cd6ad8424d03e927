"""The environment that a job gets."""

import os

from ....events.orders import StartOrder
from ....events.values.amounts import MILLI
from ....services.node.instructions import Task

_FROM_NODE = ("PATH", "HOME", "USER", "LOGNAME", "LANG")  # Nothing else of the worker's: its COHORTQ_URL is a secret.


def slot_environment(order: StartOrder, node: str, gpu_ids: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """What a slot's tasks get unless their submitter says otherwise, and what they get in any case."""
    defaults = {name: os.environ[name] for name in _FROM_NODE if name in os.environ}
    defaults["OMP_NUM_THREADS"] = str(max(1, order["amounts"].get("cpu", 0) // MILLI))
    defaults["PYTHONUNBUFFERED"] = "1"  # Or Python, seeing no terminal, would hold lines back, and a stop lose them.
    fixed = {
        "COHORTQ_NODE": node,
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order. CUDA's own puts the fastest first.
    }
    if gang := order.get("gang"):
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


def task_environment(task: Task) -> dict[str, str]:
    """The variables that tell a task which one it is."""
    return {"COHORTQ_JOB": task.workload, "COHORTQ_INDEX": str(task.number), "COHORTQ_ATTEMPT": str(task.attempt)}
