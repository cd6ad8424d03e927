"""The arithmetic of quotas: what a queue or cohort owns, lends, borrows and has free."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import le
from typing import NamedTuple

FlavorResource = tuple[str, str]  # A flavor and a resource: what one quota is of.
Charge = dict[FlavorResource, int]

UNLIMITED = 1 << 100


class FlavorOption(NamedTuple):
    """One choice of a flavor for each resource that is asked for."""

    flavors: dict[str, str]
    charge: Charge  # What that takes of the quotas. Unlimited resources are left out.


@dataclass(slots=True, eq=False, repr=False)
class Member:
    """A queue or a cohort. When a quota object changes, every field is worked out again but a queue's `used`."""

    name: str
    weight: int = 1000
    parent: Cohort | None = None
    height: int = 0
    flavors_of: dict[str, list[str]] = field(default_factory=dict)  # By resource, all that its tree lists.
    quota: Charge = field(default_factory=dict)  # Its own, and all that its children lend.
    kept: Charge = field(default_factory=dict)  # The part of its quota that it doesn't lend.
    ceiling: Charge = field(default_factory=dict)  # Its quota plus its borrowing limit, where it has one.
    used: Charge = field(default_factory=dict)

    def charge(self, charge: Charge, sign: int = 1) -> None:
        for flavor_resource, amount in charge.items():
            member: Member | None = self
            change = sign * amount
            while member is not None and change:
                before = member.used.get(flavor_resource, 0)
                member.used[flavor_resource] = before + change
                if member.kept and (kept := member.kept.get(flavor_resource)):
                    change = max(0, before + change - kept) - max(0, before - kept)
                member = member.parent

    def free(self, flavor_resource: FlavorResource) -> int:
        used = self.used.get(flavor_resource, 0)
        if self.parent is None:
            return self.quota.get(flavor_resource, 0) - used
        free = self.parent.free(flavor_resource)
        if flavor_resource in self.kept:
            free += max(0, self.kept[flavor_resource] - used)
        if flavor_resource in self.ceiling:
            free = min(free, self.ceiling[flavor_resource] - used)
        return free

    def fits(self, charge: Charge) -> bool:
        return all(map(le, charge.values(), map(self.free, charge)))

    def fits_own_quota(self, charge: Charge) -> bool:
        for flavor_resource, amount in charge.items():
            if self.used.get(flavor_resource, 0) + amount > self.quota.get(flavor_resource, 0):
                return False
        return True

    def most(self, flavor_resource: FlavorResource) -> int:
        """What would be free if nothing ran."""
        if self.parent is None:
            return self.quota.get(flavor_resource, 0)
        return min(
            self.ceiling.get(flavor_resource, UNLIMITED),
            self.kept.get(flavor_resource, 0) + self.parent.most(flavor_resource),
        )

    def could_fit(self, charge: Charge) -> bool:
        """Whether it would fit if nothing ran."""
        return all(amount <= self.most(flavor_resource) for flavor_resource, amount in charge.items())

    def is_over(self, flavor_resource: FlavorResource) -> bool:
        return self.used.get(flavor_resource, 0) > self.quota.get(flavor_resource, 0)

    def lender(self, flavor_resource: FlavorResource, amount: int) -> Member:
        """Whose quota this amount would come from: the first member upwards that has it to spare, or the root."""
        member = self
        while member.parent is not None:
            used = member.used.get(flavor_resource, 0)
            if used + amount <= member.quota.get(flavor_resource, 0):
                break
            amount -= max(0, member.kept.get(flavor_resource, 0) - used)
            member = member.parent
        return member

    def lineage(self) -> Iterator[Member]:
        """Itself, and each cohort above it."""
        member: Member | None = self
        while member is not None:
            yield member
            member = member.parent


@dataclass(slots=True, eq=False, repr=False)
class Cohort(Member):
    children: list[Member] = field(default_factory=list)
