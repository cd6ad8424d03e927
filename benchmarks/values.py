"""Calls that carry data: large arguments and results, and chains of calls."""

from collections.abc import Iterator

from . import trials
from .figures import Effort, Row, Target
from .systems import ours

DATA_ROWS = {  # By trial: the work, and the most of Ray's time that it may take.
    "shared_put": ("50 MiB to 20 calls, with put", 0.5),
    "shared_argument": ("50 MiB to 20 calls, as an argument, against Ray's put", 2),
    "large_argument": ("One argument of 50 MiB", 1),
    "large_result": ("One result of 50 MiB", 1),
    "chain": ("500 calls that each need the one before", 0.5),
}


def values(effort: Effort) -> Iterator[Row]:
    """Large arguments and results, and chains of calls, on cohortq and Ray."""
    of_ray = trials.of_peer("ray", effort, "with_data")
    with ours.started() as system:
        together = trials.with_data(system, effort)
    with ours.started_apart() as system:
        apart = trials.with_data(system, effort)
    for trial, (work, bound) in DATA_ROWS.items():
        theirs = of_ray.get("shared_put" if trial == "shared_argument" else trial, [])
        yield Row(work, "ms", together[trial], "Ray", theirs, Target("at most", bound, "ratio"))
    for trial, (work, _) in DATA_ROWS.items():
        yield Row(f"{work.partition(', against')[0]}, on two nodes with no folder in common", "ms", apart[trial])
    yield Row("50 MiB from a call on one node to a call on the other", "ms", apart["handed_over"])
