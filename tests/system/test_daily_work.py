"""Stored scripts, output files, terminals and pipes, on a whole cluster."""

import hashlib
import os
import signal
import subprocess
import sys
import termios
from contextlib import closing

from cohortq.workers.access.output import Attempt
from cohortq.workers.access.remote_process import RemoteProcess
from tests.harness import PATIENCE_S, eventually, is_running
from tests.terminal import Window


def test_a_script_runs_as_it_was_submitted_and_finds_its_neighbours(cluster, tmp_path):
    cli, script = cluster.cli, tmp_path / "bin/job.py"
    script.parent.mkdir()
    (tmp_path / "bin/neighbour.py").write_text("WORD = 'near'")
    text = f"#!{sys.executable}\nimport sys, neighbour\nprint('first', neighbour.WORD, sys.argv[1:])\n"
    script.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    job = cli.submit("--hold", "--output", "logs/%x-%j.out", "bin/job.py", "-v", "--", "a b")
    script.write_text("#!/bin/sh\necho second")
    cluster.publish({"type": "workload.updated", "workload": job, "held": False})
    cluster.outcome(job)
    cluster.outcome(again := cli("rerun", job).stdout.strip())
    for each in job, again:
        assert (tmp_path / f"logs/job.py-{each}.out").read_text() == "first near ['-v', '--', 'a b']\n"
    assert cli("show", "--script", job).stdout == text
    assert not list(script.parent.glob(".*")) and "neighbour" not in str(cluster.events())

    elsewhere = cluster.submit(
        "/no/such/job.sh", "x", script='#!/bin/sh -e\necho "${0##*/}" $1', output=f"{tmp_path}/o"
    )
    cluster.outcome(elsewhere)
    assert (tmp_path / "o").read_text() == "job.sh x\n"
    [refused] = cluster.publish({"type": "workload.submitted", "command": ["x"], "script": "hunter2"})
    assert "interpreter" in refused["error"] and "hunter2" not in str(cluster.events())


def test_output_files_are_emptied_shared_or_refused_and_never_hold_up_a_limit(cluster, tmp_path):
    def ended(script, **fields):
        job = cluster.submit("sh", "-c", script, chdir=str(tmp_path), **fields)
        return cluster.await_event("workload.ended", workload=job)

    ended("echo $COHORTQ_ATTEMPT; echo e >&2; false", output="out", error="err", retries=1)
    ended("echo a; echo b >&2; echo c", output="both", error="both")
    ended("echo $COHORTQ_INDEX", output="all", array="0-3")
    assert [(tmp_path / name).read_text() for name in ("out", "err", "both")] == ["2\n", "e\n", "a\nb\nc\n"]
    assert sorted((tmp_path / "all").read_text().split()) == list("0123")
    assert "Not a directory" in ended("touch ran", output="out/below")["reason"] and not (tmp_path / "ran").exists()
    full = ended("echo a", output="/dev/full")
    assert full["outcome"] == "succeeded" and "No space left" in cluster.cli("logs", full["workload"]).stderr
    os.mkfifo(tmp_path / "stuck")
    with open(tmp_path / "stuck", "r+b", buffering=0):  # Nothing reads it.
        assert "time" in ended("yes", output="stuck", time=0.3)["reason"]


def test_a_terminal_has_its_size_ctrl_c_and_exit_code_and_stores_nothing(cluster, tmp_path):
    with closing(Window(cluster.cli, "run", "--env", "PS1=ready>", "--", "bash", "--norc", "-i")) as window:
        window.shows("ready>")
        window.type("stty size; : hunter2\n")
        window.shows("30 100")
        window.resize(40, 120)
        window.type("until [ \"$(stty size)\" = '40 120' ]; do :; done; sh -c 'echo a$((1+1)); exec sleep 600'\n")
        window.shows("a2")
        window.type("\x03")
        window.shows("ready>")
        window.type("unset HISTFILE; exit 7\n")
        assert window.process.wait(PATIENCE_S) == 7
        assert termios.tcgetattr(window.device)[3] & termios.ECHO
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]

    window = Window(cluster.cli, "run", "--pty", "--", "sh", "-c", "echo pid $$.; exec sleep 600")
    pid = int(window.shows(r"pid (\d+)\.")[1])
    window.close()
    eventually(lambda: not is_running(pid))


def test_a_pipe_loses_nothing_when_connections_drop_and_is_left_unread_unless_asked_for(cluster, server):
    data, digest = os.urandom(6 << 20), hashlib.sha256()
    (source := cluster.cli.folder / "data").write_bytes(data)
    with source.open("rb") as stdin:
        job = cluster.cli.start("run", "-i", "--", "cat", stdin=stdin, stdout=subprocess.PIPE, text=False)
    digest.update(job.stdout.read(1 << 20))
    server.link.call("CLIENT", "KILL", "TYPE", "pubsub")
    digest.update(job.stdout.read())
    job.stdout.close()
    assert job.wait() == 0 and digest.digest() == hashlib.sha256(data).digest()

    unread = cluster.cli("run", "--", "cat", input="data")
    assert unread.stdout == "" and unread.stderr.count("--stdin") == 1


def test_a_command_beside_a_job_shares_its_lot_and_outlasts_the_worker(make_cluster, tmp_path):
    cluster = make_cluster(resources="cpu=2,gpu=1")
    job = cluster.submit("sleep", "600", chdir=str(tmp_path), env={"A": "b"}, resources={"gpu": 1})
    cluster.await_event("task.started", workload=job)
    script = "echo $A $CUDA_VISIBLE_DEVICES $PWD $(cat); echo e >&2; exit 3"
    done = cluster.cli("exec", job, "--", "sh", "-c", script, input="in", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (3, f"b 0 {tmp_path} in\n", "e\n")

    def start(*command, **options):
        (stdin, keys), (screen, stdout) = os.pipe(), os.pipe()
        process = RemoteProcess(cluster.link, "n1", Attempt(job), command, (stdin, stdout, 2), **options)
        for descriptor in stdin, stdout:
            os.close(descriptor)
        return process, os.fdopen(keys, "wb", 0), os.fdopen(screen, "rb", 0)

    missing, *pipes = start("no-such-program")
    assert missing.wait() == 127 and "no-such-program" in missing.problem
    given = {"B": "c", "COHORTQ_NODE": "other"}
    task, keys, screen = start("/bin/sh", "-c", "echo $A $B $COHORTQ_NODE; exec cat", variables=given, inherit=False)
    assert screen.readline() == b"c n1\n"
    cluster.nodes["n1"].send_signal(signal.SIGUSR1)
    cluster.nodes["n1"].wait()
    keys.write(b"meanwhile\n")
    cluster.start_node("n1", "cpu=2,gpu=1")
    assert screen.readline() == b"meanwhile\n"
    task.send_signal(signal.SIGUSR2)
    assert task.wait() == 128 + signal.SIGUSR2

    left, *more = start("sh", "-c", "echo $$; exec sleep 600")
    pid = int(more[1].readline())
    left.hang_up()
    eventually(lambda: not is_running(pid))
    last, *most = start("sh", "-c", "echo; exec sleep 600")
    most[1].readline()
    cluster.publish({"type": "workload.cancelled", "workload": job})
    assert last.wait() == 128 + signal.SIGTERM
    for pipe in *pipes, keys, screen, *more, *most:
        pipe.close()


def test_on_a_shared_cluster_all_of_this_is_its_owners(lab):
    alice, bob, carol = lab.alice, lab.bob, lab.carol
    alice.write("daily.sh", "#!/bin/sh\necho up\nexec sleep 600\n")
    job = alice.submit("--output", "daily/%u.out", "daily.sh")
    try:
        eventually(lambda: alice.shell("cat daily/alice.out", check=False).stdout == "up\n")
        script = "id -un; stat -c %U daily daily/alice.out; tty -s && echo tty"
        assert carol("exec", "-t", job, "--", "sh", "-c", script).stdout.split() == [*["alice"] * 3, "tty"]
        assert alice("exec", job, "--", "cat", input="mine").stdout == "mine"
        assert "echo up" in carol("show", "--script", job).stdout
        assert "Only its owner" in bob.refusal("exec", job, "--", "true")
        assert "Only its owner" in bob.refusal("show", "--script", job)
    finally:
        alice("cancel", job)
