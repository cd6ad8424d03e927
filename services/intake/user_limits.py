"""How much one user of a shared cluster may have unfinished, so that nobody fills the memory that all need."""

from collections.abc import Sized
from typing import cast

import orjson

from ...events import limits, log
from ...events.errors import Refused
from ...events.requests import Submit
from ...events.values.arrays import count_tasks
from ...projections.state.cluster import Cluster

# What the scheduler keeps in memory, beyond the text of a submission.
_BYTES_OF_BUNDLE = 512
_BYTES_OF_ITEM = {"each": 64, "array": 256, "after": 256, "dependencies": 512, "tolerations": 256}

_REMEDY = "Wait for some to end, or cancel some. An array counts as one job."


def size_of(fact: log.WorkloadSubmitted, request: Submit) -> int:
    """The bytes that a workload counts as, with its environment."""
    at_once = 1  # Nodes' slots bound the tasks of all other arrays.
    if fact["kind"] == "external" and "array" in fact:
        at_once = min(count_tasks(fact["array"]), fact.get("throttle", limits.EXTERNAL_TASKS_AT_ONCE))
    size_bytes = len(orjson.dumps([fact, request.env, request.inherited_env, request.script]))
    for field in _BYTES_OF_ITEM.keys() & fact.keys():
        size_bytes += _BYTES_OF_ITEM[field] * len(cast(Sized, fact.get(field)))
    return size_bytes + _BYTES_OF_BUNDLE * len(fact["bundles"]) * at_once


def check_room_for(cluster: Cluster, fact: log.WorkloadSubmitted) -> None:
    owner, owned = fact["owner"], cluster.unfinished_of
    if owned.workloads[owner] >= limits.WORKLOADS_OF_USER:
        raise Refused(
            f"{owner} has {limits.WORKLOADS_OF_USER:,} unfinished jobs, which is the limit for one user. {_REMEDY}"
        )
    if (total := owned.size_bytes[owner] + fact["size_bytes"]) > limits.BYTES_OF_USER:
        raise Refused(
            f"With this one, {owner}'s unfinished jobs would take {total:,} bytes for their commands, lines and "
            f"environments, and the limit for one user is {limits.BYTES_OF_USER:,}. {_REMEDY}"
        )
    if owned.shapes[owner] >= limits.SHAPES_OF_USER and not cluster.has_shape(fact):
        check_room_for_a_shape(cluster, owner)


def check_room_for_a_shape(cluster: Cluster, owner: str) -> None:
    if cluster.unfinished_of.shapes[owner] >= limits.SHAPES_OF_USER:
        raise Refused(
            f"{owner}'s unfinished jobs have {limits.SHAPES_OF_USER:,} different combinations of queue, priority, "
            f"resources and time limit, which is the limit for one user. {_REMEDY}"
        )
