import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from distributed import Client, LocalCluster

from ..rig import SLOTS
from . import noop


class Dask:
    def __init__(self, client: Client) -> None:
        self._client = client

    def calls(self, count: int) -> None:
        self._client.gather(self._client.map(noop, range(count), pure=False))

    def call(self) -> None:
        self._client.submit(noop, pure=False).result()

    def naps(self, seconds: Sequence[float]) -> None:
        self._client.gather(self._client.map(time.sleep, seconds, pure=False))


@contextmanager
def started() -> Iterator[Dask]:
    cluster = LocalCluster(n_workers=SLOTS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        yield Dask(client)
