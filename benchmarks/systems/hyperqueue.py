import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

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
        job = Job()
        for command in commands:
            job.program(command, stdout=None, stderr=None)  # By default, it makes two files a task.
        self._client.wait_for_jobs([self._client.submit(job)])


@contextmanager
def started() -> Iterator[HyperQueue]:
    with LocalCluster(os.getcwd(), WorkerConfig(cores=SLOTS)) as cluster:
        yield HyperQueue(cluster.client())
