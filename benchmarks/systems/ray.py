import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import ray
from ray.util import placement_group, remove_placement_group

from tests.harness import PATIENCE_S

from ..rig import SLOTS
from . import GROUP_CPUS, Idler, noop, waves


class Ray:
    def __init__(self) -> None:
        self._noop, self._nap = ray.remote(noop), ray.remote(lambda seconds: time.sleep(seconds))
        self._actor = ray.remote(num_cpus=0)(Idler).remote()

    def calls(self, count: int) -> None:
        ray.get([self._noop.remote(number) for number in range(count)])

    def call(self) -> None:
        ray.get(self._noop.remote())

    def actor_calls(self, count: int) -> None:
        ray.get([self._actor.noop.remote() for _ in range(count)])

    def groups(self, count: int) -> None:
        for wave in waves(count):
            groups = [placement_group([{"CPU": GROUP_CPUS}]) for _ in range(wave)]
            if not all(group.wait(PATIENCE_S) for group in groups):  # `ready` would run a task in each.
                raise TimeoutError("Ray didn't place a group.")
            for group in groups:
                remove_placement_group(group)

    def naps(self, seconds: Sequence[float]) -> None:
        ray.get([self._nap.remote(each) for each in seconds])


@contextmanager
def started() -> Iterator[Ray]:
    with ray.init(
        address="local",
        num_cpus=SLOTS,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path.cwd()),
    ):
        yield Ray()
