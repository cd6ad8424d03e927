import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from cohortq import Client
from tests.harness import Cli

from ..rig import SLOTS, live_cluster
from . import GROUP_CPUS, Idler, increment, new_array, noop, touch, waves


class Cohortq:
    def __init__(self, client: Client, cli: Cli) -> None:
        self._client, self._cli, self._actor = client, cli, client.actor(Idler)

    def calls(self, count: int) -> None:
        _await_all(self._client.submit(noop, number) for number in range(count))

    def call(self) -> None:
        self._client.submit(noop).result()

    def actor_call(self) -> None:
        self._actor.noop().result()

    def shared_put(self, array: object, calls: int) -> None:
        self.shared_argument(self._client.put(array), calls)

    def shared_argument(self, array: object, calls: int) -> None:
        _await_all(self._client.submit(touch, array) for _ in range(calls))

    def large_argument(self, array: object) -> None:
        self._client.submit(touch, array).result()

    def large_result(self, size: int) -> None:
        touch(self._client.submit(new_array, size).result())

    def chain(self, calls: int) -> None:
        last: Any = 0
        for _ in range(calls):
            last = self._client.submit(increment, last)
        assert last.result() == calls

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


class TwoNodes(Cohortq):
    def handed_over(self, size: int) -> None:
        made = self._client.options(node="n1").submit(new_array, size)
        self._client.options(node="n2").submit(touch, made).result()


def _await_all(futures: Iterable[Future[Any]]) -> None:
    for future in list(futures):
        future.result()


@contextmanager
def started(appendfsync: str = "always") -> Iterator[Cohortq]:
    with live_cluster(appendfsync=appendfsync) as cluster, Client() as client:
        yield Cohortq(client, cluster.cli)


@contextmanager
def started_apart() -> Iterator[TwoNodes]:
    """Two nodes and a client, each with a folder of values of its own, as on three machines."""
    with live_cluster(nodes=0) as cluster:
        places = {name: {"COHORTQ_VALUES": str(cluster.cli.folder / name)} for name in ("n1", "n2", "client")}
        for name in "n1", "n2":
            cluster.start_node(name, f"cpu={SLOTS // 2}", env=places[name])
        with patch.dict(os.environ, places["client"]), Client() as client:
            yield TwoNodes(client, cluster.cli)
