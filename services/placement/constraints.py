"""Selectors and taints."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from ...events.quota_specs import FlavorSpec, Taint, Toleration

Selector = Mapping[str, Sequence[str]]


def unmatched_key(selector: Selector, labels: Mapping[str, str]) -> str | None:
    return next((key for key, allowed in selector.items() if labels.get(key) not in allowed), None)


def untolerated(taints: Iterable[Taint], tolerations: Sequence[Toleration]) -> Taint | None:
    """The first taint that keeps work with these tolerations away."""
    tolerated = {(each["key"], each["value"], each["effect"]) for each in tolerations}
    for taint in taints:
        matching = product((taint["key"], ""), (taint["value"], None), (taint["effect"], ""))
        if taint["effect"] != "PreferNoSchedule" and tolerated.isdisjoint(matching):
            return taint
    return None


def flavor_matches(flavor: FlavorSpec, selector: Selector, tolerations: Sequence[Toleration]) -> bool:
    """Whether work may take a flavor. Unlike a node, a flavor needn't have every label that the selector names."""
    if any(key in selector and value not in selector[key] for key, value in flavor["labels"].items()):
        return False
    return not (flavor["taints"] and untolerated(flavor["taints"], [*tolerations, *flavor["tolerations"]]))
