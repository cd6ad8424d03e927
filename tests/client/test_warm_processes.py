import os
import signal
import subprocess
import sys
import time

import pytest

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
