import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from cohortq import Client
from tests.harness import Cli

from ..rig import live_cluster
from . import GROUP_CPUS, Idler, noop, waves


class Cohortq:
    def __init__(self, client: Client, cli: Cli) -> None:
        self._client, self._cli, self._actor = client, cli, client.actor(Idler)

    def calls(self, count: int) -> None:
        _await_all(self._client.submit(noop, number) for number in range(count))

    def call(self) -> None:
        self._client.submit(noop).result()

    def actor_calls(self, count: int) -> None:
        _await_all(self._actor.noop() for _ in range(count))

    def groups(self, count: int) -> None:
        removals = []
        for wave in waves(count):
            groups = [self._client.group([{"cpu": GROUP_CPUS}]) for _ in range(wave)]
            for group in groups:
                group.ready()
            removals += [group.remove() for group in groups]
        _await_all(removals)

    def commands(self, count: int) -> None:
        self._cli("run", "--array", f"1-{count}", "--", "true", timeout=None)

    def naps(self, seconds: Sequence[float]) -> None:
        _await_all(self._client.submit(time.sleep, each) for each in seconds)


def _await_all(futures: Iterable[Future[None]]) -> None:
    for future in list(futures):
        future.result()


@contextmanager
def started(appendfsync: str = "always") -> Iterator[Cohortq]:
    with live_cluster(appendfsync=appendfsync) as cluster, Client() as client:
        yield Cohortq(client, cluster.cli)
