"""A set of parked shapes that knows at once whether none of them can be helped."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .workloads import Shape


class ParkedShapes:
    __slots__ = ("_needing", "shapes")

    def __init__(self) -> None:
        self.shapes: dict[Shape, None] = {}
        self._needing: Counter[str] = Counter()

    def file(self, shape: Shape, sign: int) -> None:
        """Add a shape while it has its parking, or with -1, take it out."""
        if sign > 0:
            self.shapes[shape] = None
        else:
            del self.shapes[shape]
        # One that can preempt, or is only held back, can start with nothing free.
        if shape.parking and "admission" not in shape.parking.wakes:
            for resource in shape.request:
                if all(resource in bundle for bundle in shape.bundles):
                    self._needing[resource] += sign

    def needed_by_all(self) -> list[str]:
        """The resources without some of which none of them can start."""
        return [resource for resource, count in self._needing.items() if count == len(self.shapes)]
