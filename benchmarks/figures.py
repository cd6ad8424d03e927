"""What a benchmark is given, and what it gives back."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")

ENOUGH_S = 30


class Effort(NamedTuple):
    size: float = 1.0  # The share of each benchmark's full counts.
    runs: int = 3

    def count(self, full: int) -> int:
        return max(1, round(full * self.size))

    def repeat(self, work: Callable[..., T], *arguments: object) -> list[T]:
        """The result of each run. None begins once the earlier ones have taken `ENOUGH_S`."""
        enough_at = time.monotonic() + ENOUGH_S
        return [work(*arguments) for _ in range(self.runs) if time.monotonic() < enough_at]

    def rates(self, work: Callable[[int], object], full: int) -> list[float]:
        """How many a second `work(count)` does, in each run."""
        count = self.count(full)
        return [count / took_s for took_s in self.repeat(seconds, work, count)]


class Target(NamedTuple):
    side: Literal["at least", "at most"]
    bound: float
    of: Literal["figure", "ratio"] = "figure"


@dataclass(frozen=True)
class Row:
    """Our figure in each run, and perhaps those of something to hold it against."""

    work: str
    unit: str
    ours: Sequence[float]
    against: str = ""
    theirs: Sequence[float] = field(default_factory=list)
    target: Target | None = None

    @property
    def is_incomplete(self) -> bool:
        return bool(self.against) and not self.theirs

    @property
    def ratio(self) -> float | None:
        if not any(self.theirs):
            return None
        return statistics.median(self.ours) / statistics.median(self.theirs)

    @property
    def is_met(self) -> bool | None:
        """None if it has no target, or the figure to compare with is missing."""
        if self.target is None:
            return None
        figure = self.ratio if self.target.of == "ratio" else statistics.median(self.ours)
        if figure is None:
            return None
        return figure >= self.target.bound if self.target.side == "at least" else figure <= self.target.bound


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def percentile(samples: Sequence[float], percent: int) -> float:
    return sorted(samples)[ceil(len(samples) * percent / 100) - 1]
