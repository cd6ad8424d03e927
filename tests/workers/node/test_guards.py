"""Real processes under guards."""

import os
import resource
import signal
import socket
import sys
from pathlib import Path
from unittest.mock import ANY

import psutil
import pytest

from cohortq.workers.guard.memory import tree_bytes
from tests.harness import eventually, is_running

# Leaves a child in a session of its own, whose parent is gone.
DETACH = "(setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' &); until [ -e pid ]; do sleep 0.01; done"


@pytest.mark.parametrize(("script", "code"), [("true", 0), ("exit 7", 7), ("kill -KILL $$", 137), ("kill $$", 143)])
def test_an_exit_by_signal_is_128_plus_its_number(bench, script, code):
    assert bench.run("sh", "-c", script)[::2] == (code, None)


def test_one_guard_serves_one_task_after_another(bench):
    for _ in range(3):
        bench.run("sh", "-c", "echo $PPID >> guards")
    assert len(set(bench.await_file("guards").split())) == 1


def test_a_silent_task_leaves_no_file_and_a_loud_one_private_files(bench):
    bench.run("true")
    assert not (bench.folder / "logs").exists()
    bench.run("sh", "-c", "echo 1 >&2; echo 2 > /dev/stderr; echo 3")
    assert (bench.output(), bench.output(".err")) == ("3\n", "1\n2\n")
    assert (bench.folder / "logs/0.out").stat().st_mode & 0o777 == 0o600


def test_what_a_task_leaves_behind_ends_with_it(bench):
    assert bench.run("sh", "-c", DETACH)[::2] == (0, None)
    assert not is_running(int(bench.await_file("pid")))


def test_a_stop_ends_children_that_called_setsid(bench):
    process = bench.start("sh", "-c", f"{DETACH}; exec sleep 600")
    detached = int(bench.await_file("pid"))
    process.stop(600)
    assert bench.wait().ending == "stopped"
    assert not is_running(detached)


def test_a_task_can_tidy_up_within_its_grace(bench):
    process = bench.start("sh", "-c", "trap 'sleep 0.1; echo saved; exit 0' TERM; : > up; while :; do sleep 0.05; done")
    bench.await_file("up")
    process.stop(600)
    assert bench.wait()[::2] == (0, "stopped")
    assert bench.output() == "saved\n"


def test_a_task_that_ignores_sigterm_is_killed_after_its_grace(bench):
    process = bench.start("sh", "-c", "trap '' TERM; : > up; sleep 600")
    bench.await_file("up")
    process.stop(0.1)
    assert bench.wait()[::2] == (137, "stopped")


def test_a_stop_that_comes_too_late_harms_neither_that_task_nor_the_next(bench):
    process = bench.start("sh", "-c", "echo $$ > new; mv new pid")
    pid = int(bench.await_file("pid"))
    eventually(lambda: not psutil.pid_exists(pid))
    process.stop(0)
    assert bench.wait()[::2] == bench.run("sleep", "0.05")[::2] == (0, None)


def test_the_task_of_a_killed_guard_is_lost_and_ends(bench):
    process = bench.start("sh", "-c", "echo $$ > new; mv new pid; exec sleep 600")
    pid = int(bench.await_file("pid"))
    process.guard.process.kill()
    assert bench.wait().ending == "lost"
    eventually(lambda: not is_running(pid))
    assert bench.run("true").code == 0


def test_what_cannot_start_is_named(bench):
    (bench.folder / "data.txt").touch()
    assert bench.run("pyhton") == (127, ANY, "unstartable", "Node n1 can't run 'pyhton': No such file or directory.")
    assert bench.run("./data.txt")[::2] == (126, "unstartable")
    assert bench.run("").ending == bench.run("true", environment={"A=B": ""}).ending == "unstartable"
    assert bench.run("true", directory="/no/where").reason.startswith("Node n1 can't enter /no/where")


def test_a_node_that_cannot_write_is_at_fault(bench):
    (bench.folder / "scratch").touch()
    assert bench.run("true").ending == "node_fault"


def test_a_program_is_looked_up_on_the_jobs_own_path(bench):
    (bench.folder / "mine").write_text("#!/bin/sh\nexit 5")
    (bench.folder / "mine").chmod(0o700)
    assert bench.run("mine", environment={"PATH": str(bench.folder)}).code == 5
    assert bench.run("mine").code == 127


def test_a_scratch_folder_is_empty_at_first_and_gone_afterwards(bench):
    for _ in range(2):
        bench.run("sh", "-c", "ls; pwd; touch left", directory=None)
        [folder] = bench.output().split()
        assert not Path(folder).exists()


def test_a_child_gets_the_descriptors_that_it_is_given_and_no_others(bench):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        bench.run("sh", "-c", "echo hi >&4; ls /proc/$$/fd", fds={4: theirs.fileno()})
        assert ours.recv(10) == b"hi\n"
    assert bench.output().split() == ["0", "1", "2", "4"]


def test_pages_that_forked_children_share_count_once(bench):
    forks = (
        "import os, time; data = b'x' * (40 << 20); os.fork(); os.fork(); open(f'up{os.getpid()}', 'w'); time.sleep(99)"
    )
    process = bench.start(sys.executable, "-S", "-c", forks)
    eventually(lambda: len(list(bench.folder.glob("up*"))) == 4)
    assert 40 << 20 < tree_bytes(process.guard.pid, limit_bytes=0) < 80 << 20


def with_limits(written):
    return {"PATH": os.environ["PATH"], "COHORTQ_LIMITS": written}


def test_a_task_has_its_submitters_limits_and_the_next_one_the_nodes(bench):
    report = "umask; ulimit -Sn; ulimit -Hn; nice; echo ${COHORTQ_LIMITS-unset}; ls /proc/$$/fd"
    bench.run("sh", "-c", report)
    usual, nice = bench.output(), min(19, os.nice(0) + 3)
    bench.run("sh", "-c", report, environment=with_limits(f"umask=027 nice={nice} nofile=40:50"))
    assert bench.output().split() == ["0027", "40", "50", str(nice), "unset", "0", "1", "2"]
    bench.run("sh", "-c", report)
    assert bench.output() == usual


def test_a_submitters_limits_stay_within_the_nodes(bench):
    bench.run("sh", "-c", "ulimit -Sn; nice", environment=with_limits("nofile=unlimited:unlimited nice=-20"))
    assert bench.output().split() == [str(resource.getrlimit(resource.RLIMIT_NOFILE)[1]), str(os.nice(0))]


@pytest.mark.parametrize("limits", ["as=1:1", "nofile=0:0", "nofile=many", "umask=999", "colour=red"])
def test_limits_that_nothing_can_run_under_fail_the_task_and_not_the_node(bench, limits):
    end = bench.run("true", environment=with_limits(limits))
    assert end.code and end.ending in (None, "unstartable")


def test_a_limit_on_file_size_binds_the_task_and_spares_its_output(bench):
    end = bench.run("sh", "-c", "echo kept; echo lost > file", environment=with_limits("fsize=0:0"))
    assert (end.code, bench.output()) == (128 + signal.SIGXFSZ, "kept\n")


@pytest.mark.parametrize("limits", ["", "nofile=40:50"])
def test_a_task_inherits_no_ignored_or_blocked_signal_from_the_worker(bench, limits):
    handler, mask = signal.signal(signal.SIGUSR2, signal.SIG_IGN), signal.pthread_sigmask(signal.SIG_BLOCK, {1, 15, 17})
    try:
        bench.start("grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status", environment=with_limits(limits))
    finally:
        signal.signal(signal.SIGUSR2, handler), signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    bench.wait()
    assert [int(bits, 16) & 0x7FFFFFFF for bits in bench.output().split()[1::2]] == [0, 0]


@pytest.mark.parametrize("limits", ["", "nofile=40:50"])
def test_a_script_with_no_shebang_runs_in_sh_and_any_other_cause_is_named(bench, limits):
    def run(text, name="./job", mode=0o700):
        (bench.folder / "job").write_bytes(text)
        (bench.folder / "job").chmod(mode)
        return bench.run(name, "a b", environment=with_limits(limits))

    assert (run(b'echo "$1"').code, bench.output()) == (0, "a b\n")
    assert "CRLF" in run(b"#!/bin/sh\r\necho hi\r\n").reason
    assert "CRLF" in run(b"#!/usr/bin/env sh\r\necho hi\r\n").reason
    assert "'/no/python', which doesn't exist" in run(b"#! /no/python -u\n").reason
    assert "'/etc/passwd', which can't be run" in run(b"#!/etc/passwd\n").reason
    assert "byte order mark" in run(b"\xef\xbb\xbf#!/bin/sh\n").reason
    assert "neither a script nor a program" in run(b"MZ\0\0").reason
    assert "chmod +x ./job" in run(b"#!/bin/sh\n", mode=0o600).reason
    assert "write ./job" in run(b"#!/bin/sh\n", name="job").reason
    assert "directory" in run(b"", name="/tmp").reason
    assert "sh -c" in run(b"", name="echo hi").reason


def test_children_of_one_guard_get_their_own_variables_and_limits(bench):
    def seen(environment, **variables):
        script = "echo $PPID $SHARED $OWN $COHORTQ_LIMITS $(umask)"
        assert bench.run("/bin/sh", "-c", script, environment=environment, variables=variables).code == 0
        return bench.output().split()

    environment = {"SHARED": "a", "OWN": "inherited", "COHORTQ_LIMITS": "umask=027"}
    guard, *first = seen(environment, OWN="1")
    assert first == ["a", "1", "0027"]
    assert seen(environment) == [guard, "a", "inherited", "0027"]
    environment["COHORTQ_LIMITS"] = "umask=077"
    assert seen(environment, OWN="2") == [guard, "a", "2", "0077"]
    assert seen({"COHORTQ_LIMITS": "umask=002"}) == [guard, "0002"]
