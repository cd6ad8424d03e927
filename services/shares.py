"""Fair sharing: weighted dominant-resource shares."""

from collections.abc import Iterable
from fractions import Fraction

from ..projections.quotas import Member, Slot

Share = tuple[int, Fraction]  # A member of weight 0 that borrows is in a class above all others.
NO_SHARE: Share = (0, Fraction(0))


def share(member: Member) -> Share:
    """The largest part of what its parent could lend that it borrows, of any resource, over its weight."""
    parent, ratio = member.parent, Fraction(0)
    if parent is None:
        return NO_SHARE
    for resource, flavors in member.tree.flavors_of.items():
        slots = [(flavor, resource) for flavor in flavors]
        borrowed = sum(max(0, member.used.get(slot, 0) - member.quota.get(slot, 0)) for slot in slots)
        if borrowed and (lendable := sum(map(parent.most, slots))):
            ratio = max(ratio, Fraction(borrowed, lendable))
    if not ratio:
        return NO_SHARE
    return (0, ratio * 1000 / member.weight) if member.weight else (1, ratio)


def is_over(member: Member, slots: Iterable[Slot]) -> bool:
    return any(map(member.is_over, slots))


def borrows(member: Member) -> bool:
    return any(
        member.is_over((flavor, resource)) for resource, flavors in member.tree.flavors_of.items() for flavor in flavors
    )
