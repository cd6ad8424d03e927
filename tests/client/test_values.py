"""Large values. The client and each node have a folder of values of their own, as on different machines."""

import asyncio
import gc
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import wait
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy
import pytest

from cohortq import Client, NotStored, Refused, ValueLost
from cohortq.client import calls
from cohortq.workers.access.values import transfer
from tests.harness import PATIENCE_S, LiveCluster, Server, eventually

MB = 1 << 20


def files_in(folder):
    return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]


def mapped_file(array):
    """The file in which an array's data lies."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line.split()[5]
    return None


def start_node(cluster, name, place, resources="cpu=2"):
    return cluster.start_node(name, resources, env={"COHORTQ_VALUES": str(place / name)})


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("machines")


@pytest.fixture(scope="module")
def apart(tmp_path_factory, place):
    with tempfile.TemporaryDirectory(prefix="cohortq-") as folder:
        server = Server(folder)
        cluster = LiveCluster(tmp_path_factory.mktemp("apart"), server.url)
        try:
            cluster.start(0)
            for name in "n1", "n2":
                start_node(cluster, name, place)
            yield cluster
        finally:
            cluster.close()
            server.kill()


@pytest.fixture
def laptop(apart, place, connect, monkeypatch):
    """A client on a machine with no node."""
    monkeypatch.setenv("COHORTQ_VALUES", str(place / "laptop"))
    return connect(apart)


def test_on_one_machine_an_array_is_mapped_from_its_one_file_and_can_be_changed(apart, place, connect, monkeypatch):
    def change(array):
        array += 1
        return mapped_file(array), array[0]

    monkeypatch.setenv("COHORTQ_VALUES", str(place / "n1"))
    client = connect(apart).options(node="n1")
    data = client.put(numpy.zeros(MB))
    [file] = files_in(place)
    assert [client.submit(change, data).result(PATIENCE_S) for _ in range(2)] == [(file, 1)] * 2
    assert not data.result().any() and not os.stat(Path(file).parents[1]).st_mode & 0o077

    result = client.submit(numpy.ones, (1000, 1000), order="F").result(PATIENCE_S)
    assert mapped_file(result).startswith(str(place / "n1")) and result.flags.writeable and result.flags.f_contiguous
    del data
    eventually(lambda: not files_in(place))
    assert result.sum() == 1e6


def test_an_equal_argument_closure_or_bound_value_is_stored_once_and_fetched_once(laptop, place, tmp_path):
    array, words, gate = numpy.arange(MB), [str(each) for each in range(100_000)], tmp_path / "gate"
    os.mkfifo(gate)
    on_n1 = laptop.options(node="n1")
    later = on_n1.options(after=on_n1.submit(gate.read_text))
    calls = [later.submit(numpy.take, array.copy(), index) for index in range(3)]
    calls += [later.submit(lambda index=index: array[index]) for index in range(3)]
    calls += [later.submit(partial(numpy.take, array, index)) for index in range(3)]
    calls += [later.submit(lambda index, of: int(of[index]), index, of=words) for index in range(3)]
    kept = laptop.put(array), later.submit(lambda first, second: first is second[0], words, [words])
    assert len(files_in(place / "laptop")) == 2

    gate.write_text("")
    assert [call.result(PATIENCE_S) for call in calls] == [0, 1, 2] * 4 and kept[1].result(PATIENCE_S)
    eventually(lambda: len(files_in(place / "n1")) == 1)
    del kept
    eventually(lambda: not files_in(place))


def test_a_result_stays_on_its_node_which_its_readers_prefer_and_outlasts_the_client(laptop, place):
    def where(data):
        return os.environ["COHORTQ_NODE"], len(data)

    with laptop:
        made = laptop.options(node="n2").submit(bytes, 2 * MB)
        wait([made], PATIENCE_S)
        assert laptop.submit(where, made).result(PATIENCE_S) == ("n2", 2 * MB)
        assert laptop.options(node="n1").actor(list).append(made).result(PATIENCE_S) is None
        assert made._result._fetching is None and not files_in(place / "laptop")
    assert made.result() == bytes(2 * MB)
    eventually(lambda: not files_in(place))


def test_the_event_loop_goes_on_while_an_awaited_result_is_fetched(laptop, monkeypatch):
    def download_once_the_loop_has_run(*arguments):
        loop.call_soon_threadsafe(has_run.set)
        assert has_run.wait(PATIENCE_S)
        transfer.download(*arguments)

    loop, has_run = asyncio.new_event_loop(), threading.Event()
    monkeypatch.setattr("cohortq.client.values.download", download_once_the_loop_has_run)
    with closing(loop), laptop:
        assert loop.run_until_complete(laptop.submit(bytes, MB)) == bytes(MB)


@pytest.mark.parametrize("in_threads", [False, True])
def test_an_actor_that_fetches_an_argument_holds_up_only_that_clients_calls(
    laptop, apart, connect, monkeypatch, in_threads
):
    class Scale:
        def __init__(self):
            self.weights = []

        def weigh(self, data):
            self.weights.append(len(data))
            return self.weights[:]

    class AsyncScale(Scale):
        async def weigh(self, data):
            return super().weigh(data)

    def read_when_let(*arguments, read=transfer.read_chunk):
        is_asked.set()
        may_answer.wait()
        return read(*arguments)

    is_asked, may_answer = threading.Event(), threading.Event()
    monkeypatch.setattr(transfer, "read_chunk", read_when_let)
    scale = laptop.options(max_concurrency=3).actor(Scale if in_threads else AsyncScale)
    large, behind = scale.weigh(laptop.put(bytes(MB))), scale.weigh("behind")
    try:
        assert is_asked.wait(PATIENCE_S)
        assert connect(apart).get_actor(scale._state.await_id()).weigh("").result(PATIENCE_S) == [0]
    finally:
        may_answer.set()
    assert MB in large.result(PATIENCE_S) and 6 in behind.result(PATIENCE_S)
    assert in_threads or behind.result() == [0, MB, 6]  # Threads that begin in order can still pass each other.


def test_after_many_large_calls_no_file_is_left(laptop, place):
    count = int(os.environ.get("LARGE_CALLS", 100))
    arguments = (number.to_bytes(4) * 50_000 for number in range(count))
    assert sum(map(len, laptop.map(bytes.swapcase, arguments))) == count * 200_000
    failing = laptop.submit(int, bytes(MB))
    assert isinstance(failing.exception(PATIENCE_S), ValueError)
    eventually(lambda: not files_in(place))


def test_a_result_that_was_passed_to_an_actor_is_freed_without_the_garbage_collector(laptop, place, request):
    class Scale:
        def make(self):
            return bytes(MB)

        def weigh(self, data):
            return len(data)

    gc.disable()
    request.addfinalizer(gc.enable)
    scale = laptop.actor(Scale)
    assert scale.weigh(scale.make()).result(PATIENCE_S) == MB
    assert scale.weigh(laptop.submit(bytes, MB)).result(PATIENCE_S) == MB
    eventually(lambda: not files_in(place))


def test_a_killed_client_leaves_nothing_but_what_its_detached_actor_needs(apart, laptop, place):
    source = f"""if True:
        import cohortq, time
        client = cohortq.Client({apart.url!r})
        client.options(name="kept", detached=True).actor(bytearray, b"x" * {MB})
        result = client.submit(bytes.swapcase, client.put(b"y" * {MB}))
        print(len(result.result()), flush=True)
        time.sleep(600)
    """
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as script:
        assert int(script.stdout.readline()) == MB
        script.kill()
    eventually(lambda: not files_in(place / "laptop"))
    assert laptop.get_actor("kept").count(b"x").result(PATIENCE_S) == MB
    [deposits] = apart.cli.folder.glob("**/*+values")
    assert files_in(deposits)
    laptop.kill(laptop.get_actor("kept"))
    eventually(lambda: not files_in(place) and not files_in(deposits))


def test_detached_work_whose_arguments_no_projector_takes_is_refused_and_cancelled(apart, laptop, monkeypatch):
    def as_if_huge(file, *terms, deposit=transfer.Deposit):
        return deposit(file._replace(size_bytes=1 << 60), *terms)

    monkeypatch.setattr("cohortq.client.values.Deposit", as_if_huge)
    with pytest.raises(Refused, match="bytes are too many"):
        laptop.options(name="huge", detached=True).actor(bytearray, bytes(MB))
    assert apart.outcome(apart.await_event("workload.submitted", name="huge")["workload"]) == "cancelled"


def test_a_full_disk_fails_one_call(laptop, place):
    def with_a_small_disk(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (MB, resource.RLIM_INFINITY))
        return bytes(size)

    with pytest.raises(NotStored, match=r"can't be stored on node n\d.*Make room"):
        laptop.submit(with_a_small_disk, 2 * MB).result(PATIENCE_S)
    assert laptop.submit(with_a_small_disk, MB // 2).result(PATIENCE_S) == bytes(MB // 2)
    try:
        with pytest.raises(NotStored, match="on this machine"):
            laptop.submit(len, with_a_small_disk(2 * MB))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert laptop.submit(len, bytes(MB // 2)).result(PATIENCE_S) == MB // 2
    eventually(lambda: not files_in(place))


def test_a_handle_that_leaves_its_client_takes_the_object_along(laptop, apart):
    data = laptop.put(bytes(MB))
    assert pickle.loads(pickle.dumps(data)) == bytes(MB)
    with Client(apart.url) as other:
        assert other.submit(len, data).result(PATIENCE_S) == MB


def test_a_result_can_be_passed_to_another_client_also_after_its_own_has_shut_down(laptop, apart, connect):
    with laptop:
        made, data = laptop.submit(bytes, MB), laptop.put(bytes(MB))
    later = connect(apart)
    assert later.submit(len, made).result(PATIENCE_S) == MB
    with pytest.raises(ValueLost, match="freed when its client was shut down"):
        later.submit(len, data)


def test_another_clients_lost_result_is_computed_again_only_as_often_as_it_may_be(laptop, apart, place, connect):
    on_n2 = laptop.options(node="n2")
    again, once = on_n2.submit(bytes, MB + 1), on_n2.options(restarts=0).submit(bytes, MB + 2)
    wait([again, once], PATIENCE_S)
    for future in again, once:
        (file,) = [hold.file for hold in future.pickled_result.holds]
        (path,) = (place / "n2").rglob(file.name)
        path.unlink()
    other = connect(apart).options(node="n1")
    with pytest.raises(ValueLost, match="no longer has it"):
        other.submit(len, once).result(PATIENCE_S)
    assert other.submit(len, again).result(PATIENCE_S) == MB + 1


def test_two_clients_compute_each_others_lost_results_again_at_once(laptop, apart, place, connect, monkeypatch):
    def together(*arguments, available=calls.available):
        both.wait(PATIENCE_S)
        return available(*arguments)

    clients, both = [laptop, connect(apart)], threading.Barrier(2)
    lost = [client.options(node="n2").submit(bytes, MB + extra) for extra, client in enumerate(clients)]
    wait(lost, PATIENCE_S)
    for future in lost:
        next((place / "n2").rglob(future.pickled_result.holds[0].file.name)).unlink()
    monkeypatch.setattr(calls, "available", together)
    sizes = [client.options(node="n1").submit(len, each) for client, each in zip(clients, lost[::-1], strict=True)]
    assert [size.result(PATIENCE_S) for size in sizes] == [MB + 1, MB]


def test_results_that_are_lost_with_their_node_are_computed_again(apart, laptop, place, monkeypatch):
    def impatiently():
        from cohortq.workers.access.values import transfer

        transfer._PATIENCE["keeper"] = transfer._Patience(0.5, 60)

    class Impatient:
        """As an argument, it shortens the wait for a lost node in a call's process."""

        def __reduce__(self):
            return impatiently, ()

    worker = start_node(apart, "doomed", place, "cpu=1,rare=1")
    there = laptop.options(resources={"cpu": 1, "rare": 1})
    doubled = there.submit(numpy.multiply, there.submit(numpy.ones, MB), 2)  # Its input is freed.
    unread, once = there.submit(numpy.full, MB, 3), there.options(restarts=0).submit(numpy.ones, MB)
    wait([doubled, unread, once], PATIENCE_S)
    eventually(lambda: len(files_in(place / "doomed")) == 3)
    worker.send_signal(signal.SIGKILL)
    eventually(lambda: not files_in(place / "doomed"))
    start_node(apart, "doomed", place, "cpu=1,rare=1")

    monkeypatch.setitem(transfer._PATIENCE, "keeper", transfer._Patience(0.5, 60))
    on_n1 = laptop.options(node="n1")
    on_n1.submit(str, Impatient()).result(PATIENCE_S)
    total = on_n1.submit(float, on_n1.submit(numpy.sum, on_n1.submit(numpy.add, doubled, 1)))
    assert total.result(PATIENCE_S) == 3 * MB
    assert unread.result(PATIENCE_S).sum() == 3 * MB and doubled.result(PATIENCE_S).sum() == 2 * MB
    for lost in once, on_n1.submit(abs, on_n1.submit(len, once)):
        with pytest.raises(ValueLost, match="kept by node doomed, which is gone"):
            lost.result(PATIENCE_S)


def test_on_a_shared_cluster_values_are_their_owners_files_and_nobody_else_can_ask_for_one(lab):
    source = f"""if True:
        import cohortq, glob, os, sys
        os.environ["COHORTQ_VALUES"] = os.getcwd()  # So that it must all be fetched.
        client = cohortq.Client()
        made = client.submit(bytes.swapcase, b"x" * {MB})
        assert made.result() == b"X" * {MB}
        print(*made.pickled_result.holds[0].file, flush=True)
        sys.stdin.read()
    """
    command = lab.alice.wrapped([sys.executable, "-c", source])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=lab.alice.env, text=True, **pipes) as script:
        name, _, source, _ = script.stdout.readline().split()
        path = f"/var/tmp/cohortq-values-{lab.alice.uid}/{source}/{name}"
        assert lab.root.python(f"import os; print(os.stat({path!r}).st_uid)").stdout.split() == [str(lab.alice.uid)]
        assert "PermissionError" in lab.bob.python(f"open({path!r})", check=False).stderr
        ask = f"""if True:
            from cohortq.workers.access.locate import open_cluster
            from cohortq.workers.access.rpc import RpcClient
            asker = RpcClient(open_cluster().of("alice"), as_owner=True)
            print(len(asker.ask({source!r}, {{"name": {name!r}, "offset": 0}}).data))
        """
        assert int(lab.carol.python(ask).stdout) and "permission" in lab.bob.python(ask, check=False).stderr.lower()
