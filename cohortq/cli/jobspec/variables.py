"""The environment variables that a node sets for every job, and that a job therefore can't set itself."""

from collections.abc import Mapping

from ...events.errors import Refused
from ..requests import RawEvent

# Each variable, and what to do in place of setting it.
SET_BY_NODE = {
    "CUDA_VISIBLE_DEVICES": "It lists the GPUs that the job is given: ask for them with --gpus, or `gpu` in a file.",
    "CUDA_DEVICE_ORDER": "It is always PCI_BUS_ID, so that CUDA numbers the GPUs of --gpus as the node does.",
    "COHORTQ_NODE": "To choose the node, use --node, or `affinity` in a file.",
    "COHORTQ_INDEX": "To choose the indexes, use --array, or `array` in a file.",
    "COHORTQ_JOB": "Give your variable another name.",
    "COHORTQ_ATTEMPT": "Give your variable another name.",
}
SET_BY_NODE_IN_GANG = {
    "COHORTQ_RANK": "Give your variable another name.",
    "PET_NNODES": "To choose the number of ranks, use --nodes, or `replicas` in a file.",
    **dict.fromkeys(
        ("PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"),
        "To use another value, give it to torchrun as a flag.",
    ),
}


def is_gang(request: RawEvent) -> bool:
    return request.get("replicas", 1) > 1 or len(request.get("bundles", ())) > 1


def check_settable(variables: Mapping[str, object], *, gang: bool) -> None:
    """Refuse a variable that the user set on purpose and the node would override."""
    overridden = SET_BY_NODE | SET_BY_NODE_IN_GANG if gang else SET_BY_NODE
    for name, value in variables.items():
        if name in overridden and (name, value) != ("CUDA_DEVICE_ORDER", "PCI_BUS_ID"):
            raise Refused(f"{name} is set by the node, so your value would be lost. {overridden[name]}")
