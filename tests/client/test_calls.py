import asyncio
import os
import pickle
import sys
import threading
import time
import traceback
from concurrent import futures

import pytest

from cohortq import Refused, TaskFailed


def sleep_after_noting_pid(path):
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").rename(path)
    time.sleep(600)


def variables(*names):
    return [os.environ[name] for name in names]


def test_futures_work_with_the_standard_library(client):
    calls = [client.submit(pow, 2, n) for n in range(20)]
    assert not futures.wait(calls, 60).not_done
    assert sorted(call.result() for call in futures.as_completed(calls)) == [2**n for n in range(20)]
    assert list(client.map(divmod, [7, 9], [2, 4], chunksize=5)) == [(3, 1), (2, 1)]

    async def double(n):
        return 2 * n

    async def main():
        in_executor = asyncio.get_running_loop().run_in_executor(client, abs, -1)
        return await asyncio.gather(in_executor, asyncio.wrap_future(client.submit(double, n=2)))

    assert asyncio.run(main()) == [1, 4]


def test_calls_from_many_threads_get_their_own_results_and_share_workloads(client):
    with futures.ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda k: [client.submit(abs, -n - k) for n in range(1000)], range(4)))
    assert [[call.result(60) for call in batch] for batch in batches] == [list(range(k, k + 1000)) for k in range(4)]
    assert len({call.job for batch in batches for call in batch}) < 2000


def test_each_call_sees_its_own_job_and_index(client):
    calls = [client.submit(variables, "COHORTQ_JOB", "COHORTQ_INDEX", "COHORTQ_ATTEMPT") for _ in range(200)]
    assert [call.result(60) for call in calls] == [[call.job, str(call.index), "1"] for call in calls]


def test_an_exception_is_raised_again_with_its_remote_traceback(client):
    class Declined(Exception):
        def __init__(self, account, amount):
            super().__init__(f"{account} lacks {amount}")
            self.amount = amount

    def withdraw():
        raise Declined("savings", 5)

    with pytest.raises(Declined, match="savings lacks 5") as caught:
        client.submit(withdraw).result(60)
    assert caught.value.amount == 5
    assert "in withdraw" in "".join(traceback.format_exception(caught.value))
    assert f'File "{__file__}"' in str(caught.value.__cause__)


def test_an_exception_that_cannot_be_pickled_still_says_what_it_was(client):
    def fail():
        raise KeyError("held", threading.Lock())

    with pytest.raises(TaskFailed, match=r"KeyError.*held"):
        client.submit(fail).result(60)


def test_a_failure_is_final_only_once_its_retries_are_spent(client):
    def third_time_lucky():
        assert os.environ["COHORTQ_ATTEMPT"] == "3", os.environ["COHORTQ_ATTEMPT"]
        return "lucky"

    assert client.options(retries=2).submit(third_time_lucky).result(60) == "lucky"
    with pytest.raises(AssertionError, match=r"^2"):
        client.options(retries=1).submit(third_time_lucky).result(60)


def test_a_call_that_kills_its_process_takes_no_other_with_it(client):
    def crash_at(n):
        return os._exit(9) if n == 150 else n

    calls = [client.options(restarts=1).submit(crash_at, n) for n in range(300)]
    with pytest.raises(TaskFailed, match="exited with code 9"):
        calls.pop(150).result(60)
    assert [call.result(60) for call in calls] == [n for n in range(300) if n != 150]


def test_a_call_that_passes_its_time_limit_fails_and_says_so(client):
    with pytest.raises(TaskFailed, match="time"):
        client.options(time=0.3).submit(time.sleep, 600).result(60)


def test_a_long_call_holds_back_none_that_were_leased_with_it(client, tmp_path):
    def short_but_for(n):
        return sleep_after_noting_pid(tmp_path / "pid") if n == 500 else n

    assert sum(client.map(abs, range(500))) > 0
    calls = [client.submit(short_but_for, n) for n in range(1000)]
    assert not futures.wait(calls[:500] + calls[501:], 60).not_done


def test_arguments_and_results_of_100_mb_pass(client):
    data = os.urandom(1000) * 100_000
    assert client.submit(bytes.swapcase, data).result(100) == data.swapcase()


def test_what_cannot_be_pickled_is_named(client):
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match="Argument 'end' of print, a lock"):
        client.submit(print, 1, end=lock)
    with pytest.raises(pickle.PicklingError, match=r"The function .*<lambda>.*lock"):
        client.submit(lambda: lock)
    with pytest.raises(pickle.PicklingError, match=r"The result of .* on node n\d"):
        client.submit(threading.Lock).result(60)


def test_a_module_that_the_node_cannot_import_is_named(client, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def f(): pass")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        import only_here
    with pytest.raises(ModuleNotFoundError, match=r"on node n\d by .*python.*only_here"):
        client.submit(only_here.f).result(60)


def test_a_missing_interpreter_is_named(client, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    with pytest.raises(TaskFailed, match=r"Node n\d can't start the client's Python, /nowhere/python"):
        client.submit(abs, 1).result(60)


def test_the_usual_queue_comes_from_the_environment(connect, monkeypatch):
    monkeypatch.setenv("COHORTQ_QUEUE", "nowhere")
    client = connect()
    with pytest.raises(Refused, match="nowhere"):
        client.submit(abs, 1).result(60)
    assert client.options(queue="default").submit(abs, 1).result(60) == 1


def test_affinity_holds_for_calls_that_ask_for_nothing(client):
    on_n2 = client.options(node="n2", resources={})
    assert set(on_n2.map(os.getenv, ["COHORTQ_NODE"] * 4)) == {"n2"}
    assert client.options(node="n9", soft=True).submit(abs, 1).result(60) == 1
    with pytest.raises((TaskFailed, Refused), match="n9"):
        client.options(node="n9").submit(abs, 1).result(60)


def test_work_that_no_node_could_hold_is_warned_of(client, caplog):
    call = client.options(resources={"cpu": 99}).submit(abs, 1)
    assert call.job
    assert "99" in caplog.text and not call.done()
    assert client.options(resources={"cpu": 99}).submit(abs, 2).job != call.job
    assert caplog.text.count("stays pending") == 1


def test_following_a_quiet_log_ends_when_the_client_shuts_down(client):
    events = client.events(follow=True)
    assert next(events)["seq"] == 1
    client.shutdown()
    assert "node.joined" in [event["type"] for event in events]


def test_published_events_show_in_the_log(client):
    job = client.publish({"type": "workload.submitted", "command": ["true"]})
    ends = (event for event in client.events(follow=True) if event["type"] == "workload.ended")
    assert next(event for event in ends if event["workload"] == job)["outcome"] == "succeeded"
    assert next(client.events(after=int(job) - 1))["program"]["command"] == ["true"]
    with pytest.raises(Refused, match="comand"):
        client.publish({"type": "workload.submitted", "comand": ["true"]})


def test_a_call_is_listed_by_its_function(client, shared_cluster):
    future = client.submit(pow, 2, 10)
    assert shared_cluster.cli.json("show", future.job)["function"] == "pow"
    rows = [line.split()[:2] for line in shared_cluster.cli("list", "--all").stdout.splitlines()]
    assert [future.job, "pow"] in rows
