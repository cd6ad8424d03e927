"""The environment of a batch job: what --export passes on, and Slurm's variables."""

import os
import socket
from collections.abc import Mapping
from typing import Any

from ..events.errors import Refused
from ..events.quota_specs import DEFAULT_QUEUE
from ..events.users import local_user
from ..events.values.amounts import parse_amount
from ..events.values.arrays import count_tasks, parse_array
from ..workers.access.local.home import cluster_name
from .allocation import ALLOCATION_VARIABLE, NodeShare, count_of, format_allocation
from .command_line import SlurmOptions, comma_list
from .notation import MEBIBYTE, format_counts, parse_mebibytes

SubmissionFields = dict[str, Any]  # Those of a `workload.submitted` event.

# The options that a job can read back, and the variable that has each.
_VARIABLE_OF_OPTION = {
    "account": "SLURM_JOB_ACCOUNT",
    "qos": "SLURM_JOB_QOS",
    "dependency": "SLURM_JOB_DEPENDENCY",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
}


def exported(export: str, environment: Mapping[str, str]) -> dict[str, str]:
    """What --export passes on of an environment. PATH always is, and so is what describes the job itself."""
    entries = [entry.partition("=") for entry in comma_list(export)]
    named = {name for name, equals, _ in entries if not equals}
    everything = not entries or "ALL" in map(str.upper, named)
    kept = {
        name: value
        for name, value in environment.items()
        if everything or name in (*named, "PATH") or name.startswith(("COHORTQ_", "SLURM", "CUDA_"))
    }
    return kept | {name: value for name, equals, value in entries if equals}


def job_variables(options: SlurmOptions, fields: SubmissionFields, shares: list[NodeShare]) -> dict[str, str]:
    """Slurm's variables about the job as a whole. Its node adds those that aren't known yet."""
    variables: dict[str, object] = {
        "SLURM_CLUSTER_NAME": cluster_name(),
        "SLURM_JOB_NAME": options.get("job-name") if "job-name" in fields.get("labels", ()) else fields.get("name", ""),
        "SLURM_JOB_PARTITION": fields.get("queue") or default_partition(),
        "SLURM_JOB_USER": local_user(),
        "SLURM_JOB_UID": os.getuid(),
        "SLURM_JOB_GID": os.getgid(),
        "SLURM_SUBMIT_DIR": _directory(),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), len(shares)),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), 0),
        **{variable: options[name] for name, variable in _VARIABLE_OF_OPTION.items() if options.get(name)},
    }
    if options.get("open-mode", "").lower() == "append":
        variables["SLURM_OPEN_MODE"] = "a"
    if "array" in fields:
        spans, _ = parse_array(fields["array"])
        variables |= {
            "SLURM_ARRAY_TASK_COUNT": count_tasks(spans),
            "SLURM_ARRAY_TASK_MIN": spans[0][0],
            "SLURM_ARRAY_TASK_MAX": range(*spans[-1])[-1],
            "SLURM_ARRAY_TASK_STEP": spans[0][2] if len(spans) == 1 else 1,
        }
    return {name: str(value) for name, value in variables.items()}


def share_variables(options: SlurmOptions, shares: list[NodeShare], resources: SubmissionFields) -> dict[str, str]:
    """Slurm's variables about what the job has on its nodes. `resources` are those that flags have set."""
    first = shares[0]
    variables: dict[str, object] = {
        ALLOCATION_VARIABLE: format_allocation(shares),
        "SLURM_TASKS_PER_NODE": format_counts(share.tasks for share in shares),
        "SLURM_JOB_CPUS_PER_NODE": format_counts(share.cpus for share in shares),
        "SLURM_CPUS_ON_NODE": first.cpus,
    }
    if options.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), sum(share.tasks for share in shares))
    if "cpu" in resources:
        variables["SLURM_CPUS_PER_TASK"] = max(1, first.cpus // first.tasks)
    elif "cpus-per-task" in options:
        variables["SLURM_CPUS_PER_TASK"] = count_of(options, "cpus-per-task")
    if first.gpus:
        variables["SLURM_GPUS_ON_NODE"] = first.gpus
    if "memory" in resources:
        variables["SLURM_MEM_PER_NODE"] = parse_amount("memory", resources["memory"]) // MEBIBYTE
    else:
        for name, per in ("mem", "NODE"), ("mem-per-cpu", "CPU"), ("mem-per-gpu", "GPU"):
            if name in options:
                variables[f"SLURM_MEM_PER_{per}"] = parse_mebibytes(options[name])
    return {name: str(value) for name, value in variables.items()}


def _directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise Refused("The current directory no longer exists. Change to another.") from None


def default_partition() -> str:
    return os.environ.get("COHORTQ_QUEUE") or DEFAULT_QUEUE
