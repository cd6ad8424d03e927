"""Work on a node behaves as it would in its submitter's shell, and no amount of output harms the node."""

import os
import resource
import subprocess
import sys

import pytest

from cohortq import Client
from tests.harness import eventually


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster(nodes=0)
    cluster.cli.env.pop("PYTHONUNBUFFERED", None)
    cluster.start_node("n1", "cpu=2", "--max-output", "1Mi")
    return cluster


def restrict():
    os.umask(0o027)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))


CALLS = """
import os, subprocess, cohortq

def report():
    return subprocess.getoutput("umask; ulimit -n").split()

class Actor:
    def report(self):
        return report()

with cohortq.Client() as client:
    print(*client.submit(report).result(), *client.actor(Actor).report().result())
    os.umask(0o007)
    print(*client.submit(report).result())
"""


def test_commands_gangs_reruns_calls_and_actors_have_their_submitters_umask_and_limits(cluster):
    cli, report = cluster.cli, ("--", "sh", "-c", "echo $(umask) $(ulimit -n)")
    assert cli("run", "--name", "a", "--clean-env", *report, preexec_fn=restrict).stdout == "0027 200\n"
    assert cli("logs", "-f", cli("rerun", "a").stdout.strip()).stdout == "0027 200\n"
    cluster.start_node("n2")
    assert cli("run", "--nodes", 2, *report, preexec_fn=restrict).stdout == "0027 200\n" * 2
    script = subprocess.check_output([sys.executable, "-c", CALLS], env=cli.env, preexec_fn=restrict, text=True)
    assert script.splitlines() == ["0027 200 0027 200", "0007 200"]


def test_run_starts_scripts_as_a_shell_would_and_shows_pythons_lines_at_once(cluster):
    cli, script = cluster.cli, cluster.cli.folder / "job.sh"
    script.write_text("echo ran ${PYTHONUNBUFFERED:-buffered}")
    assert "chmod +x ./job.sh" in cli("run", "--", "./job.sh", check=False).stderr
    script.chmod(0o700)
    assert cli("run", "--env", "PYTHONUNBUFFERED=", "--", "./job.sh").stdout == "ran buffered\n"
    assert "write ./job.sh" in cli("run", "--", "job.sh", check=False).stderr
    script.write_bytes(b"#!/usr/bin/env sh\r\n")
    assert "CRLF" in cli("run", "--", "./job.sh", check=False).stderr
    train = "import time; print('epoch 1'); time.sleep(600)"
    run = cli.start("run", "--name", "train", "--", sys.executable, "-c", train, stdout=subprocess.PIPE)
    assert run.stdout.readline() == "epoch 1\n"
    cli("cancel", "train")
    assert cli("logs", "train").stdout == "epoch 1\n"


def stored_bytes(cluster):
    return sum(file.stat().st_size for file in cluster.cli.home.rglob("*.out*"))


def test_a_command_and_a_call_keep_the_start_and_the_end_of_output_past_the_cap(cluster):
    loud = "echo first; head -c 20000000 /dev/zero; echo last"
    followed = cluster.cli("run", "--", "sh", "-c", loud).stdout
    with Client(cluster.url) as client:
        client.submit(os.system, loud).result()
    assert stored_bytes(cluster) <= (2 << 20) + 32
    for job in cluster.events("workload.submitted"):
        eventually(lambda job=job: cluster.cli("show", job["workload"], check=False).returncode == 0)
        kept = cluster.cli("logs", job["workload"]).stdout
        assert kept.startswith("first\n") and kept.endswith("last\n") and kept.count("were dropped here") == 1
    assert followed.startswith("first\n") and followed.endswith("last\n")


def test_logs_ends_while_a_job_prints_without_end_and_a_follower_goes_on(cluster):
    job = cluster.cli.submit("--", "sh", "-c", "yes & until [ -e go ]; do sleep 0.02; done; kill $!; wait; echo last")
    eventually(lambda: "were dropped here" in cluster.cli("logs", job).stdout)
    follower = cluster.cli.start("logs", "-f", job, stdout=subprocess.PIPE)
    assert follower.stdout.readline() == "y\n"
    (cluster.cli.folder / "go").touch()
    assert follower.stdout.read().endswith("last\n")


def test_each_call_of_a_warm_process_has_exactly_its_own_output(cluster):
    def speak(number):
        if number % 3 == 0:
            print(number, end="")
        if number % 5 == 0:
            os.write(2, b"error %d" % number)

    with Client(cluster.url) as client:
        list(client.map(speak, range(600)))
    files = cluster.cli.home.rglob("*-1-0.*")
    expected = [f".out {number}" for number in range(0, 600, 3)] + [f".err error {each}" for each in range(0, 600, 5)]
    assert sorted(f"{file.suffix} {file.read_text()}" for file in files) == sorted(expected)
