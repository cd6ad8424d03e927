"""`cancel` spares a call that has begun, and `kill` ends it."""

import os
import time
from concurrent import futures

import pytest

from cohortq.client import calls as calls_module
from cohortq.client import executor
from tests.harness import eventually, is_running


def run_until_told(folder):
    (folder / "new").write_text(str(os.getpid()))
    (folder / "new").rename(folder / "pid")
    while not (folder / "go").exists():
        time.sleep(0.01)
    return "finished"


@pytest.fixture
def one_cpu(client):
    return client.options(group=client.group([{"cpu": 1}]))


@pytest.fixture
def blocker(one_cpu, tmp_path):
    """A running call that keeps the one CPU until the file `go` is made."""
    call = one_cpu.submit(run_until_told, tmp_path)
    eventually((tmp_path / "pid").exists)
    return call


def touch_calls(client, folder, count):
    return [client.submit((folder / f"ran-{n}").touch) for n in range(count)]


def which_ran(folder):
    return sorted(int(path.name.removeprefix("ran-")) for path in folder.glob("ran-*"))


def test_a_running_call_is_not_cancelled(blocker, tmp_path):
    assert not blocker.cancel() and blocker.running()
    (tmp_path / "go").touch()
    assert blocker.result(60) == "finished"


def test_killing_ends_a_running_call_and_cancels_a_waiting_one(client, one_cpu, blocker, tmp_path):
    client.kill(waiting := one_cpu.submit(abs, 1))
    client.kill(blocker)
    assert waiting.cancelled()
    with pytest.raises(futures.CancelledError):
        blocker.result(0)
    eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))
    with pytest.raises(TypeError, match="kill the actor"):
        client.kill(futures.Future())


def test_a_cancelled_call_never_runs_and_its_batch_goes_on(one_cpu, blocker, tmp_path):
    calls, called_back = touch_calls(one_cpu, tmp_path, 6), []
    assert calls[0].cancel() and calls[-1].job
    calls[2].add_done_callback(called_back.append)
    assert calls[2].cancel() and called_back == [calls[2]]
    assert calls[4].cancel() and futures.wait(calls[::2], 0).not_done == set()
    (tmp_path / "go").touch()
    assert [call.result(60) for call in calls[1::2]] == [None] * 3
    assert which_ran(tmp_path) == [1, 3, 5]


def test_a_call_is_cancelled_in_a_lease_behind_one_that_runs(client, one_cpu, tmp_path):
    with client._session.outbox.lock:  # So they form one batch, whose first calls show that they are short.
        quick = [one_cpu.submit(abs, n) for n in range(5)]
        running = one_cpu.submit(run_until_told, tmp_path)
        behind = touch_calls(one_cpu, tmp_path, 5)
    eventually((tmp_path / "pid").exists)
    assert all(call.cancel() for call in behind) and not running.cancel()
    (tmp_path / "go").touch()
    assert not futures.wait([*quick, running, one_cpu.submit(abs, 1)], 60).not_done
    assert which_ran(tmp_path) == []


def test_cancel_is_true_for_exactly_the_calls_that_never_run(client, tmp_path):
    calls = touch_calls(client, tmp_path, 600)
    calls[0].result(60)
    spared = [n for n in reversed(range(600)) if not calls[n].cancel()]
    client.shutdown()
    assert which_ran(tmp_path) == sorted(spared)


def test_a_call_that_waits_for_its_retry_has_run(client, one_cpu, tmp_path):
    def fail_when_told():
        run_until_told(tmp_path)
        assert os.environ["COHORTQ_ATTEMPT"] == "2"

    call = one_cpu.options(retries=1).submit(fail_when_told)
    eventually(call.running)
    client.publish({"type": "workload.updated", "workload": call.job, "held": True})
    (tmp_path / "go").touch()
    next(e for e in client.events(follow=True, after=int(call.job)) if e["type"] == "task.requeued")
    assert not call.cancel()
    client.publish({"type": "workload.cancelled", "workload": call.job, "indexes": [0], "only_unstarted": True})
    client.publish({"type": "workload.updated", "workload": call.job, "held": False})
    assert call.result(60) is None


def test_a_callback_can_cancel_other_calls(client, tmp_path):
    unplaceable, answer = client.options(resources={"cpu": 99}).submit(abs, 1), futures.Future()
    assert unplaceable.job
    client.submit(run_until_told, tmp_path).add_done_callback(lambda _: answer.set_result(unplaceable.cancel()))
    (tmp_path / "go").touch()
    assert answer.result(60) is True


def test_shutdown_cancels_waiting_calls_together_and_waits_for_the_running(client, one_cpu, blocker, tmp_path):
    calls = [one_cpu.submit(abs, n) for n in range(5000)]
    calls[-1].add_done_callback(lambda _: (tmp_path / "go").touch())
    assert calls[-1].job
    sent_before = client._session.outbox.sender.count
    client.shutdown(cancel_futures=True)
    assert all(call.cancelled() for call in calls) and blocker.result(0) == "finished"
    assert client._session.outbox.sender.count - sent_before <= len({call.batch for call in calls}) + 1
    with pytest.raises(RuntimeError, match="shutdown"):
        client.submit(abs, 1)


def test_an_abandoned_map_cancels_its_calls_without_waiting(client, one_cpu, blocker, tmp_path, monkeypatch):
    monkeypatch.setattr(calls_module.CallFuture, "wait_while_pending", None)
    results = one_cpu.map(lambda n: (tmp_path / f"ran-{n}").touch(), range(5000), timeout=0)
    with pytest.raises(TimeoutError):
        next(results)
    eventually(lambda: client._unfinished_calls() == [blocker])
    assert which_ran(tmp_path) == []


def test_with_no_scheduler_cancel_is_false_and_takes_effect_later(make_cluster, connect, monkeypatch):
    monkeypatch.setattr(calls_module, "CANCEL_TIMEOUT_S", 0.05)
    monkeypatch.setattr(executor, "CANCEL_TIMEOUT_S", 0.05)
    monkeypatch.setattr("cohortq.client.session.LEAVE_TIMEOUT_S", 0.05)
    cluster = make_cluster(nodes=0, schedulers=0, projector=False)
    client, leaving = connect(cluster), connect(cluster)
    call, given_up = client.submit(abs, 1), leaving.submit(abs, 1)
    client._session.outbox.flush()
    assert not call.cancel() and not call.running()
    leaving.shutdown(cancel_futures=True)
    assert given_up.done()
    cluster.start_scheduler()
    eventually(call.cancelled)
