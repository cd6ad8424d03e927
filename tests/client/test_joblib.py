"""The backend for joblib."""

import os
import signal
import threading
import time

import pytest

from tests.harness import eventually, is_running

joblib = pytest.importorskip("joblib")
pytest.importorskip("cohortq.joblib")


def run(function, arguments, **how):
    return joblib.Parallel(**how)(map(joblib.delayed(function), arguments))


def test_tasks_use_the_whole_cluster_by_default_and_nested_ones_stay_in_their_call(client):
    def where(_):
        return os.environ["COHORTQ_QUEUE"], set(run(lambda _: os.getpid(), range(3), n_jobs=-1)) == {os.getpid()}

    with joblib.parallel_config(backend="cohortq", client=client):
        eventually(lambda: [joblib.effective_n_jobs(n_jobs) for n_jobs in (None, -1, -2, 9)] == [4, 4, 3, 9])
        assert run(where, range(2)) == [("default", True)] * 2
        assert run(abs, range(0, -500, -1), n_jobs=2) == list(range(500))
        with pytest.raises(TypeError, match="can't be pickled"):
            run(str, [*range(20), threading.Lock()], batch_size=1)


def test_a_large_argument_of_many_tasks_is_stored_once(client, monkeypatch):
    large, store, files = os.urandom(4 << 20), client._session.values, set()

    def write(buffers, write=store.write):
        files.add((hold := write(buffers)).file)
        return hold

    monkeypatch.setattr(store, "write", write)
    with joblib.parallel_config(backend="cohortq", client=client):
        tasks = (joblib.delayed(bytes.__getitem__)(large, at) for at in range(6))
        assert joblib.Parallel(batch_size=2)(tasks) == list(large[:6])
    assert len(files) == 1


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_ends_the_other_tasks(client, tmp_path, error):
    script, noted = os.getpid(), tmp_path / "pid"

    def task(number):
        if number == 0:
            (tmp_path / "new").write_text(str(os.getpid()))
            (tmp_path / "new").rename(noted)
            time.sleep(600)
        while not noted.exists():
            time.sleep(0.01)
        if error is KeyError:
            raise KeyError(number)
        os.kill(script, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with joblib.parallel_config(backend="cohortq", client=client):
            with pytest.raises(error):
                run(task, range(2))
            eventually(lambda: not is_running(int(noted.read_text())))
            assert run(abs, [-1]) == [1]
    finally:
        signal.signal(signal.SIGINT, before)
