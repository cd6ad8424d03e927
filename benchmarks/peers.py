"""The comparison with other systems."""

import statistics
import sys
from collections.abc import Iterator
from importlib.metadata import version

from . import trials
from .figures import Effort, Row, Target
from .rq_jobs import rq
from .systems import ours
from .throughput import leases, submissions
from .values import values

PEERS = {"ray": "Ray", "dask": "Dask", "hyperqueue": "HyperQueue"}  # By package.


def peers(effort: Effort) -> Iterator[Row]:
    """The same work on cohortq, Ray, Dask, HyperQueue, xargs and RQ, each with two slots."""
    theirs = {package: trials.of_peer(package, effort) for package in PEERS}
    print("Measuring cohortq, xargs and RQ.", file=sys.stderr)
    with ours.started() as system:
        durable = trials.all_trials(system, effort)
    with ours.started("everysec") as system:
        everysec = trials.round_trips(system, effort)
        actor_everysec = trials.round_trips(system, effort, "actor_call")["p50"]

    def against(package: str, trial: str) -> tuple[str, list[float]]:
        results = theirs[package].get(trial, [])
        return f"{PEERS[package]} {version(package)}" if results else PEERS[package], results

    def times(bound: float) -> Target:
        return Target("at least", bound, "ratio")

    calls = "No-op calls, pipelined", "a second", durable["calls"]
    for package in "ray", "dask":
        yield Row(*calls, *against(package, "calls"), times(5))
    yield Row(*calls, target=Target("at least", 5000))
    for trial in "p50", "p99":
        work = f"One call's round trip, {trial}"
        both = [against(package, trial) for package in ("ray", "dask")]
        for peer in both:
            yield Row(f"{work}, everysec", "ms", everysec[trial], *peer, Target("at most", 1, "ratio"))
        faster = min(both, key=lambda peer: statistics.median(peer[1] or [float("inf")]))
        yield Row(work, "ms", durable[trial], *faster)
    work, of_ray = "An actor call's round trip, p50", against("ray", "actor_p50")
    yield Row(f"{work}, everysec", "ms", actor_everysec, *of_ray, Target("at most", 1, "ratio"))
    yield Row(work, "ms", durable["actor_p50"], *of_ray)
    yield Row("Actor calls, pipelined", "a second", durable["actor_calls"], *against("ray", "actor_calls"), times(2))

    groups = "Groups created and removed", "a second", durable["groups"]
    yield Row(*groups, *against("ray", "groups"), times(10))
    yield Row(*groups, target=Target("at least", 3000))

    commands = "Runs of true", "a second", durable["commands"]
    yield Row(*commands, *against("hyperqueue", "commands"), times(2))
    yield Row(*commands, "xargs", effort.rates(trials.xargs, trials.PIPELINED["commands"]), times(1 / 1.5))
    for trial, work in ("short", "Tasks of 10 ms"), ("mixed", "Tasks of 1 ms to 10 s"):
        for package in PEERS:
            yield Row(work, "% of slots busy", durable[trial], *against(package, trial), Target("at least", 95))
    yield from values(effort)
    yield from leases(effort)
    yield from rq(effort)
    yield from submissions(effort)
