"""The flavors that a shape could take: those that cover its resources, and match its selector and tolerations."""

from collections.abc import Iterator
from itertools import islice, product

from ...events.quota_specs import DEFAULT_FLAVOR, Toleration
from ...events.values.amounts import MILLI, PODS, Amounts
from ...projections.state.cluster import Cluster
from ...projections.state.quotas import FlavorOption
from ...projections.state.workloads import Queue, Shape
from .constraints import flavor_matches

COMBINATIONS_TRIED = 256


def request_of(queue: Queue, shape: Shape) -> Amounts:
    return shape.request | {PODS: len(shape.bundles) * MILLI} if PODS in queue.group_of else shape.request


def uncovered(queue: Queue, shape: Shape) -> list[str]:
    return [] if queue.spec["open"] else [resource for resource in shape.request if resource not in queue.group_of]


def options_by_group(cluster: Cluster, queue: Queue, shape: Shape) -> list[list[FlavorOption]]:
    """For each resource group that is asked something of, the flavors that match and could ever fit, in order."""
    if shape.options is None:
        shape.options = [
            [each for each in options if queue.could_fit(each.charge)]
            for options in matching_by_group(cluster, queue, shape)
        ]
    return shape.options


def matching_by_group(cluster: Cluster, queue: Queue, shape: Shape) -> list[list[FlavorOption]]:
    if uncovered(queue, shape):
        return [[]]
    request, book = request_of(queue, shape), cluster.quotas
    selector, tolerations = shape.requirements.get("selector", {}), shape.requirements.get("tolerations", [])
    asked: dict[int, list[str]] = {}
    for resource in request:
        asked.setdefault(id(queue.group_of.get(resource)), []).append(resource)
    groups = []
    for resources in asked.values():
        if group := queue.group_of.get(resources[0]):
            names = [name for name in group["flavors"] if flavor_matches(book.flavor(name), selector, tolerations)]
            groups.append(
                [
                    FlavorOption(dict.fromkeys(resources, name), {(name, r): request[r] for r in resources})
                    for name in names
                ]
            )
        else:
            groups.append([FlavorOption(dict.fromkeys(resources, DEFAULT_FLAVOR), {})])
    return groups


def tolerations_in_any_flavor(cluster: Cluster, shape: Shape) -> list[Toleration]:
    """Its own, and those that the flavors of its queue would add."""
    groups = shape.queue.group_of.values() if shape.queue else ()
    flavors = (cluster.quotas.flavor(name) for group in groups for name in group["flavors"])
    return shape.requirements.get("tolerations", []) + [each for flavor in flavors for each in flavor["tolerations"]]


def combinations(groups: list[list[FlavorOption]]) -> Iterator[FlavorOption]:
    for parts in islice(product(*groups), COMBINATIONS_TRIED):
        yield FlavorOption(
            {resource: name for part in parts for resource, name in part.flavors.items()},
            {flavor_resource: amount for part in parts for flavor_resource, amount in part.charge.items()},
        )
