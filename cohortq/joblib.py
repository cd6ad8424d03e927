"""A backend for joblib, and so for scikit-learn. Importing this module registers it under the name "cohortq"."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, Unpack

from joblib import register_parallel_backend
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, SequentialBackend

from .client import Client
from .client.functions import pickled
from .client.options import Options
from .workers.access.calls.pickles import name_of
from .workers.access.views import Views


class ClusterBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs each of joblib's batches as a call, through `client` and with these options.

    With no client it uses one that stays open until the script ends, so that its processes stay warm.
    """

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, client: Client | None = None, nesting_level: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(nesting_level=nesting_level)
        self._client = (client or _default_client(os.getpid())).options(**options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """A negative number counts back from how many calls the cluster's CPUs can run at once."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs and n_jobs > 0:
            return min(n_jobs, max(self._client._max_workers, 2))
        nodes = Views(self._client._session.link).nodes()
        cpus = sum(node["capacity"].get("cpu", 0) for node in nodes if node["state"] == "ready") or os.cpu_count() or 1
        asked = (self._client._options.get("resources") or {}).get("cpu")
        calls = int(cpus / asked) if asked and isinstance(asked, int | float) else int(cpus)
        return max(min(calls + 1 + (n_jobs or -1), self._client._max_workers), 2)  # With 1, joblib runs them here.

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **_: object) -> int:
        self.parallel, effective = parallel, self.effective_n_jobs(n_jobs)
        has_own_cap = n_jobs not in (None, -1) and effective < self._client._max_workers
        self._options: Options = {"max_workers": effective} if has_own_cap else {}
        self._view = self._client.options(**self._options)
        return effective

    def submit(self, func: Any, callback: Callable[[Future[Any]], None]) -> Future[Any]:
        """joblib calls this from a callback too, where an exception would be lost. So the future takes any error."""
        future: Future[Any]
        try:
            # The tasks' arguments are passed once more by themselves, so that a large one is stored once for all calls.
            arguments = {id(each): each for _, args, kwargs in func.items for each in (*args, *kwargs.values())}
            run_batch = pickled(lambda *given: given[-1](), self._view._session.values)
            named = run_batch._replace(name=name_of(func.items[0][0]))
            future = self._view._submit_call(named, [*arguments.values(), func], {})
        except Exception as error:
            future = Future()
            future.set_exception(error)
        future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """After an error, a timeout or Ctrl-C, end the other calls."""
        aborted, self._view = self._view, self._client.options(**self._options)
        aborted._end_calls()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def get_nested_backend(self) -> tuple[object, None]:
        """A `Parallel` inside a call runs its tasks one after another, as the call has asked for only its own CPU."""
        return SequentialBackend(nesting_level=(self.nesting_level or 0) + 1), None


@cache
def _default_client(process: int) -> Client:
    """One for each process, as a fork can't use its parent's."""
    return Client()


register_parallel_backend("cohortq", ClusterBackend)
