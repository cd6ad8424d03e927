"""`max_workers` caps the calls that run at once."""

import time
from concurrent.futures import Future

import pytest

from cohortq import Client
from cohortq.client.caps import CallCap
from tests.harness import eventually


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def test_the_next_call_starts_when_one_ends_whatever_its_options(shared_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("COHORTQ_URL", shared_cluster.url)
    with Client(2) as client:
        assert client._max_workers == 2
        first, second = (client.submit(wait_for, tmp_path / name) for name in "ab")
        dependent, dropped = client.submit(str, second), client.submit(abs, 1)
        third = client.options(priority=1).submit(wait_for, tmp_path / "b")
        rest = [client.submit((tmp_path / "ran").touch) for _ in range(50)]
        eventually(lambda: first.running() and second.running())
        assert client.options(max_workers=None).submit(abs, -1).result(60) == 1
        assert dropped.cancel() and not third.running()
        (tmp_path / "a").touch()
        eventually(third.running)
        client.shutdown(wait=False, cancel_futures=True)
        assert all(call.cancelled() for call in (dependent, *rest))
        (tmp_path / "b").touch()
    assert third.result() is None and not (tmp_path / "ran").exists()


def test_leaving_waits_for_the_calls_that_the_cap_holds_back(shared_cluster):
    with Client(shared_cluster.url, max_workers=1) as client:
        calls = [client.submit(time.monotonic) for _ in range(10)]
        total = client.submit(sum, calls)
    assert (times := [call.result(0) for call in calls]) == sorted(times) and total.result(0) == sum(times)


def test_a_long_run_of_cancelled_calls_is_passed_over():
    cap, calls, sent = CallCap(1), [Future() for _ in range(5000)], []
    for call in calls:
        cap.add(call, lambda call=call: sent.append(call))
    for call in calls[1:-2]:
        call.cancel()
    calls[0].set_result(None)
    assert sent == calls[:-1]


@pytest.mark.parametrize(("wrong", "error"), [(0, ValueError), (-1, ValueError), (2.5, TypeError), ("2", TypeError)])
def test_a_wrong_cap_is_refused_before_any_cluster_is_looked_for(wrong, error):
    with pytest.raises(error, match="max_workers"):
        Client(max_workers=wrong)
