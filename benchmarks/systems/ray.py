import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import ray
from ray.util import placement_group, remove_placement_group

from tests.harness import PATIENCE_S

from ..rig import SLOTS
from . import GROUP_CPUS, Idler, increment, new_array, noop, touch, waves


class Ray:
    def __init__(self) -> None:
        self._noop, self._nap = ray.remote(noop), ray.remote(lambda seconds: time.sleep(seconds))
        self._actor = ray.remote(num_cpus=0)(Idler).remote()
        self._touch, self._new_array, self._increment = map(ray.remote, (touch, new_array, increment))

    def calls(self, count: int) -> None:
        ray.get([self._noop.remote(number) for number in range(count)])

    def call(self) -> None:
        ray.get(self._noop.remote())

    def actor_call(self) -> None:
        ray.get(self._actor.noop.remote())

    def shared_put(self, array: object, calls: int) -> None:
        stored = ray.put(array)
        ray.get([self._touch.remote(stored) for _ in range(calls)])

    def large_argument(self, array: object) -> None:
        ray.get(self._touch.remote(array))

    def large_result(self, size: int) -> None:
        touch(ray.get(self._new_array.remote(size)))

    def chain(self, calls: int) -> None:
        last = 0
        for _ in range(calls):
            last = self._increment.remote(last)
        assert ray.get(last) == calls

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
        object_store_memory=500 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path.cwd()),
    ):
        yield Ray()
