import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hyperqueue import Client, Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

from ..rig import SLOTS


class HyperQueue:
    def __init__(self, client: Client) -> None:
        self._client = client

    def commands(self, count: int) -> None:
        self._run([["true"]] * count)

    def naps(self, seconds: Sequence[float]) -> None:
        """A Python function would start an interpreter for each task."""
        self._run(["sleep", str(each)] for each in seconds)

    def _run(self, commands: Iterable[list[str]]) -> None:
        """`wait_for_jobs` looks only once a second, so a last task that depends on all the others marks the end."""
        job, mark = Job(), Path("ended").absolute()
        run = partial(job.program, stdout=None, stderr=None)  # By default, it makes two files a task.
        run(["touch", str(mark)], deps=[run(command) for command in commands])
        self._client.submit(job)
        while not mark.exists():
            time.sleep(0.005)
        mark.unlink()


@contextmanager
def started() -> Iterator[HyperQueue]:
    with LocalCluster(os.getcwd(), WorkerConfig(cores=SLOTS)) as cluster:
        yield HyperQueue(cluster.client())
