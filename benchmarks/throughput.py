"""How fast commands are taken in, and run."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from secrets import token_hex

from cohortq import Client

from . import trials
from .figures import Effort, Row, Target
from .rig import SLOTS, live_cluster, publish
from .systems import ours

PRODUCERS = 8
SLURM_SUBMISSIONS = 1000  # A second, as published. It isn't run here.


def array(effort: Effort) -> Iterator[Row]:
    """`run --array 1-3000 -- true` against `xargs`."""
    with ours.started() as system:
        commands = trials.pipelined(system, "commands", effort, 3000)
    xargs = effort.rates(trials.xargs, 3000)
    yield Row("An array of true", "a second", commands, "xargs", xargs, Target("at least", 0.5, "ratio"))


def leases(effort: Effort) -> Iterator[Row]:
    """How much later a short call starts than one submitted after it, when a call of 2 s is among them."""

    def nap(seconds: float) -> float:
        began_at = time.time()
        time.sleep(seconds)
        return began_at

    def held_back_s() -> float:
        starts = list(client.map(nap, [0.001] * 200 + [2] + [0.001] * 200))
        return max(start - min(starts[index:]) for index, start in enumerate(starts))

    with live_cluster(), Client() as client:
        runs = effort.repeat(held_back_s)
    yield Row("Held back by a task of 2 s", "s", runs, target=Target("at most", 0.5))


def submissions(effort: Effort) -> Iterator[Row]:
    """Distinct jobs from 8 producers, each of which waits until a message is logged before it sends the next."""
    with live_cluster() as cluster, ThreadPoolExecutor(PRODUCERS) as producers:
        cluster.submit("sleep", "3600", resources={"cpu": SLOTS})  # So that the rest only wait.

        def send(jobs: int) -> None:
            commands = (["python", "train.py", token_hex(8)] for _ in range(jobs))
            publish(cluster, *({"type": "workload.submitted", "command": command} for command in commands))

        def submit(in_message: int, jobs: int) -> None:
            list(producers.map(send, (min(in_message, jobs - first) for first in range(0, jobs, in_message))))

        for in_message, jobs, target in (1, 2000, None), (100, 40_000, Target("at least", 20_000)):
            rates = effort.rates(partial(submit, in_message), jobs)
            work = f"Submissions, {in_message} a message"
            yield Row(work, "a second", rates, "Slurm, as published", [SLURM_SUBMISSIONS], target)
