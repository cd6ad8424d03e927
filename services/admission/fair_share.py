"""Fair sharing: weighted dominant-resource shares."""

from collections.abc import Iterable
from fractions import Fraction

from ...projections.state.quotas import FlavorResource, Member

Share = tuple[int, Fraction]  # A member of weight 0 that borrows is in a class above all others.
NO_SHARE: Share = (0, Fraction(0))


def share(member: Member) -> Share:
    """The largest part of what its parent could lend that it borrows, of any resource, over its weight."""
    parent, ratio = member.parent, Fraction(0)
    if parent is None:
        return NO_SHARE
    for resource, flavors in member.flavors_of.items():
        flavor_resources = [(flavor, resource) for flavor in flavors]
        borrowed = sum(
            max(0, member.used.get(flavor_resource, 0) - member.quota.get(flavor_resource, 0))
            for flavor_resource in flavor_resources
        )
        if borrowed and (lendable := sum(map(parent.most, flavor_resources))):
            ratio = max(ratio, Fraction(borrowed, lendable))
    if not ratio:
        return NO_SHARE
    return (0, ratio * 1000 / member.weight) if member.weight else (1, ratio)


def is_over(member: Member, flavor_resources: Iterable[FlavorResource]) -> bool:
    return any(map(member.is_over, flavor_resources))


def borrows(member: Member) -> bool:
    return any(
        member.is_over((flavor, resource)) for resource, flavors in member.flavors_of.items() for flavor in flavors
    )
