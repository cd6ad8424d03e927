"""Nested calls: who their callers are, and what a loan of a caller's CPUs saves them from being charged.

A caller stays charged for the CPUs that it lends, and the borrower is charged only for the rest of its request.
"""

from collections.abc import Iterator, Mapping

from ...events.reports import WORKER_IS_DRAINING
from ...events.values.amounts import CPU
from .cluster import Cluster
from .nodes import Node, Room
from .workloads import BorrowedCpus, Grant, Queue, Shape


def callers_of(cluster: Cluster, shape: Shape) -> Iterator[Grant]:
    """The grant of the call or actor that submitted this work, then that one's caller, and so on while those run."""
    while "caller" in shape.requirements:
        caller = cluster.grants.get(shape.requirements["caller"])
        if caller is None or caller.stopped:
            return
        yield caller
        shape = caller.shape


def takes_nested_calls(node: Node) -> bool:
    """A cordon lets running work finish, which may take the calls that it makes. Only a node's own trouble doesn't."""
    is_able = node.cordons.get("node", WORKER_IS_DRAINING) == WORKER_IS_DRAINING
    return node.alive and node.silent_since is None and is_able


def cpus_to_lend(grant: Grant) -> int:
    """It can lend on what it has borrowed, too."""
    return grant.shape.request.get(CPU, 0) - sum((grant.lent_cpus or {}).values())


def borrowed_from(
    lenders: Mapping[Grant, int], queue: Queue | None, flavors: Mapping[str, str], room: Room
) -> BorrowedCpus:
    """What these loans cover, for work in this queue and room. A lender's CPUs count only where it is charged."""
    of_quota = of_room = 0
    for lender, amount in lenders.items():
        of_quota += amount * (lender.queue is queue and lender.flavors.get(CPU) == flavors.get(CPU))
        of_room += amount * (lender.placement.room is room)
    return BorrowedCpus({lender.id: amount for lender, amount in lenders.items()}, of_quota, of_room)
