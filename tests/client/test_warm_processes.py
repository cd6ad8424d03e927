import atexit
import builtins
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing import resource_tracker

import pytest

from cohortq import Client, TaskFailed
from cohortq.client import contexts
from cohortq.workers.access.calls.wire import PYTHON_VERSION, pack
from tests.harness import eventually, is_running


@pytest.fixture
def on_n1(client):
    return client.options(node="n1")


def pid_on(client):
    return client.submit(os.getpid).result(60)


def test_a_process_serves_one_client_and_ends_with_it(connect):
    first, second = connect(), connect()
    pid = pid_on(first.options(node="n1"))
    assert pid_on(second.options(node="n1")) != pid
    assert pid_on(first.options(node="n1")) == pid
    first.shutdown()
    eventually(lambda: not is_running(pid))


def test_a_call_has_the_directory_and_environment_of_when_it_was_submitted(on_n1, tmp_path, monkeypatch):
    def look():
        seen = os.getcwd(), os.getenv("FLAVOUR"), sys.executable
        os.chdir("/")
        return seen

    before = on_n1.submit(look), (os.getcwd(), None, sys.executable)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLAVOUR", "mint")
    for _ in range(2):
        assert on_n1.submit(look).result(60) == (str(tmp_path), "mint", sys.executable)
    assert before[0].result(60) == before[1]


def test_an_edited_module_is_imported_anew(on_n1, tmp_path, monkeypatch):
    def version():
        import edited

        return edited.VERSION

    monkeypatch.syspath_prepend(tmp_path)
    for number in range(3):
        (tmp_path / "edited.py").write_text(f"VERSION = {number}")
        assert on_n1.submit(version).result(60) == number


def test_a_process_that_died_while_idle_costs_no_restart(on_n1):
    os.kill(pid := pid_on(on_n1), signal.SIGKILL)
    assert pid_on(on_n1.options(restarts=0)) != pid


def test_a_process_exits_before_its_gpu_goes_to_other_work(on_n1):
    with_gpu = on_n1.options(resources={"gpu": 1})
    pid = pid_on(with_gpu)
    seen = with_gpu.submit(lambda: (os.path.exists(f"/proc/{pid}"), os.environ["CUDA_VISIBLE_DEVICES"]))
    was_alive, devices = seen.result(60)
    assert devices and not was_alive
    assert on_n1.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result(60) == ""


def test_each_call_has_its_own_output(on_n1, shared_cluster):
    def talk(word):
        print(word)
        subprocess.run(["echo", word.upper()])

    jobs = []
    for word in "one", "two":
        (call := on_n1.submit(talk, word)).result(60)
        jobs.append(call.job)
    assert [shared_cluster.cli("logs", job).stdout for job in jobs] == ["one\nONE\n", "two\nTWO\n"]


def test_output_can_be_read_while_a_call_runs(client, shared_cluster):
    call = client.submit(lambda: (print("begun"), time.sleep(600)))
    assert eventually(lambda: shared_cluster.cli("logs", call.job).stdout) == "begun\n"


@pytest.mark.parametrize("command", ["echo $$; exec sleep 600", "setsid sleep 600 & echo $!"])
def test_what_a_call_leaves_running_ends_with_it(on_n1, command):
    def leave():
        child = subprocess.Popen(["sh", "-c", command], stdout=subprocess.PIPE)
        pid = int(child.stdout.readline())
        if "setsid" in command:
            child.wait()
        return pid

    assert not is_running(on_n1.submit(leave).result(60))


def test_the_rest_of_a_lease_runs_after_a_call_that_left_a_process(on_n1):
    def leave_at(n):
        return subprocess.Popen(["sleep", "600"]).pid if n == 150 else n

    results = list(on_n1.map(leave_at, range(300), timeout=60))
    assert not is_running(results.pop(150))
    assert results == [n for n in range(300) if n != 150]


def test_children_that_have_ended_and_the_resource_tracker_cost_no_warm_process(on_n1):
    def use_children():
        resource_tracker.ensure_running()
        os.waitid(os.P_PID, os.posix_spawnp("true", ["true"], {}), os.WEXITED | os.WNOWAIT)
        return os.getpid()

    assert on_n1.submit(use_children).result(60) == pid_on(on_n1)


def leave_unfinished(folder):
    builtins.kept_open = open(folder / "file", "w")  # noqa: SIM115
    builtins.kept_open.write("written")
    atexit.register((folder / "atexit").touch)
    threading.Thread(target=lambda: (threading.main_thread().join(), (folder / "thread").touch())).start()


def has_finished(folder):
    return (folder / "atexit").exists() and (folder / "thread").exists() and (folder / "file").read_text() == "written"


def test_a_process_that_is_retired_exits_as_a_script_does(client, tmp_path):
    class Writer:
        write = staticmethod(leave_unfinished)

    for name in "gpu", "idle", "actor":
        (tmp_path / name).mkdir()
    client.options(resources={"gpu": 1}).submit(leave_unfinished, tmp_path / "gpu").result(60)
    assert has_finished(tmp_path / "gpu")
    client.submit(leave_unfinished, tmp_path / "idle")
    client.actor(Writer).write(tmp_path / "actor")
    client.shutdown()
    eventually(lambda: has_finished(tmp_path / "idle") and has_finished(tmp_path / "actor"))


def test_another_version_of_python_on_the_node_is_named_with_the_clients(client, monkeypatch):
    monkeypatch.setattr(contexts, "PYTHON_VERSION", "3.99")
    for call in client.submit(abs, 1), client.actor(list).copy():
        with pytest.raises(TaskFailed, match=rf"Python {PYTHON_VERSION} on the node, and Python 3.99 in the client"):
            call.result(60)


def test_a_context_of_the_first_release_has_no_version_and_still_loads(client, monkeypatch):
    monkeypatch.setattr(contexts, "encode_context", lambda context: pack(context[:4]))
    assert client.submit(abs, -1).result(60) == 1


def test_a_call_that_a_retired_process_submitted_still_runs(client, tmp_path):
    def submit_and_return():
        Client().submit((tmp_path / "ran").touch)

    client.options(resources={"gpu": 1}).submit(submit_and_return).result(60)
    assert (tmp_path / "ran").exists()
