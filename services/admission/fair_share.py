"""Fair sharing: weighted dominant-resource shares."""

from collections.abc import Iterable

from ...projections.state.quotas import FlavorResource, Member

Share = tuple[int, int]  # A class and a ratio. A member of weight 0 that borrows is in a class above all others.
NO_SHARE: Share = (0, 0)
_FRACTION_BITS = 320  # So many that unequal ratios of any amounts and weights stay unequal. `Fraction` is far slower.


def share(member: Member) -> Share:
    """The largest part of what its parent could lend that it borrows, of any resource, over its weight."""
    parent, ratio = member.parent, 0
    if parent is None:
        return NO_SHARE
    borrowed: dict[str, int] = {}
    for flavor_resource, used in member.used.items():
        flavor, resource = flavor_resource
        if (over := used - member.quota.get(flavor_resource, 0)) > 0 and flavor in member.flavors_of.get(resource, ()):
            borrowed[resource] = borrowed.get(resource, 0) + over
    for resource, amount in borrowed.items():
        if lendable := sum([parent.most((flavor, resource)) for flavor in member.flavors_of[resource]]):
            ratio = max(ratio, (amount << _FRACTION_BITS) // (lendable * (member.weight or 1)))
    return (0 if member.weight else 1, ratio) if ratio else NO_SHARE


def is_over(member: Member, flavor_resources: Iterable[FlavorResource]) -> bool:
    return any(map(member.is_over, flavor_resources))


def borrows(member: Member) -> bool:
    """Whether it uses more than its quota of anything that its tree limits."""
    for flavor, resource in member.used:
        if member.is_over((flavor, resource)) and flavor in member.flavors_of.get(resource, ()):
            return True
    return False


def sides(ours: Member, theirs: Member) -> tuple[list[Member], list[Member]]:
    """The members from each queue up to, but without, the lowest cohort above both."""
    our_side, their_side = list(ours.lineage()), list(theirs.lineage())
    while our_side and their_side and our_side[-1] is their_side[-1]:
        del our_side[-1], their_side[-1]
    return our_side, their_side
