"""Commands that outlast their worker in a real cluster, and the signals that end a worker."""

import json
import re
import signal
import subprocess

import pytest

from tests.harness import ROOT, eventually, guards_of_commands, is_running

UNIT = dict(re.findall(r"^(\w+)=(.*)", (ROOT / "deploy/cohortq-node.service").read_text(), re.MULTILINE))
RESOURCES = "cpu=4,gpu=2"


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(resources=RESOURCES, env={"CUDA_VISIBLE_DEVICES": ""})


def begin(cluster, name, *, first=":", last=":", **fields):
    """Start a job that runs until there is a file named `NAME.go`, and return its id once it is up."""
    script = f"{first}; echo before; echo $$ >> {name}.up; until [ -e {name}.go ]; do sleep 0.02; done; {last}"
    job = cluster.submit("sh", "-c", script, chdir=str(cluster.cli.folder), **fields)
    eventually(lambda: len(pids(cluster, name)) == fields.get("replicas", 1))
    return job


def pids(cluster, name):
    path = cluster.cli.folder / f"{name}.up"
    return list(map(int, path.read_text().split())) if path.exists() else []


def let_end(cluster, name):
    (cluster.cli.folder / f"{name}.go").touch()
    eventually(lambda: not any(map(is_running, pids(cluster, name))))


def end_worker(cluster, number):
    cluster.nodes["n1"].send_signal(number)
    return cluster.nodes["n1"].wait(60)


def test_commands_run_once_through_a_kill_and_a_restart_with_their_gpus_output_ranks_and_exit_codes(cluster):
    long = begin(cluster, "long", last="echo after", resources={"gpu": 2}, restarts=0)
    gang = begin(cluster, "gang", replicas=2, restarts=0)
    short = begin(cluster, "short", last="echo after; exit 7", restarts=0)
    next_on_gpus = cluster.submit("true", resources={"gpu": 1})
    assert "n1 is running already" in cluster.cli.refusal("worker", "node", "--name", "n1")
    end_worker(cluster, signal.SIGKILL)
    let_end(cluster, "short")
    cluster.start_node("n1", RESOURCES)
    assert cluster.await_event("task.finished", workload=short)["exit_code"] == 7
    assert cluster.cli("logs", short).stdout == "before\nafter\n"

    assert UNIT["KillMode"] == "process"
    assert end_worker(cluster, signal.Signals[UNIT["RestartKillSignal"]]) == 0
    cluster.await_event("node.cordoned", reason="Its worker is restarting.")
    pinned = cluster.cli.submit("--node", "n1", "--", "true")
    cluster.start_node("n1", RESOURCES)
    assert cluster.outcome(pinned) == "succeeded"
    assert not cluster.events("workload.admitted", workload=next_on_gpus)
    follower = cluster.cli.start("logs", "-f", long, stdout=subprocess.PIPE)
    assert follower.stdout.readline() == "before\n"
    let_end(cluster, "long"), let_end(cluster, "gang")
    assert follower.stdout.read() == "after\n"
    assert {cluster.outcome(job) for job in (long, gang, next_on_gpus)} == {"succeeded"}
    assert [len(pids(cluster, name)) for name in ("long", "gang", "short")] == [1, 2, 1]
    assert len(cluster.events("task.started", workload=long)) == 1
    eventually(lambda: not any(file.stat().st_size for file in cluster.cli.home.rglob("v*.jsonl")))


def test_a_worker_adopts_while_redis_is_away_and_a_refused_one_loses_nothing(cluster, server):
    long = begin(cluster, "long", restarts=0)
    unreported = begin(cluster, "unreported", last="exit 3", restarts=0)
    server.kill()
    let_end(cluster, "unreported")
    end_worker(cluster, signal.SIGKILL)
    flags = "--name", "n1", "--resources", RESOURCES, "--taint", "a=b:Sometimes"
    refused = cluster.cli.start("worker", "node", *flags, stderr=subprocess.PIPE)
    assert any(f"Adopted job {long} " in line for line in refused.stderr)
    assert any("joins when it is back" in line for line in refused.stderr)
    server.start()
    assert refused.wait(60) == 2
    cluster.start_node("n1", RESOURCES)
    assert cluster.await_event("task.finished", workload=unreported)["exit_code"] == 3
    let_end(cluster, "long")
    assert cluster.outcome(long) == "succeeded"


def test_a_worker_says_that_its_scheduler_is_older_if_that_refuses_a_field_of_its_join(make_cluster, link):
    node = make_cluster(nodes=0, schedulers=0, projector=False).start_node("n1", wait=False, stderr=subprocess.PIPE)
    [(_, join)] = eventually(lambda: link.redis.xrange(link.keys.inbox))
    reply = {"type": "reply", "number": 1, "receipts": [{"error": "protocol: there is no such field."}]}
    link.redis.xadd(link.keys.mailbox(join[b"sender"].decode()), {"mail": json.dumps([reply])})
    assert "Upgrade the schedulers first" in node.stderr.read()
    assert node.wait(60) == 2


def test_the_jobs_of_a_wiped_log_are_killed_and_not_taken_for_new_ones(make_cluster, server):
    cluster = make_cluster(projector=False)
    begin(cluster, "old")
    end_worker(cluster, signal.SIGKILL)
    cluster.schedulers[0].kill(), cluster.schedulers[0].wait()
    server.link.redis.flushall()
    cluster.start_scheduler()
    cluster.start_node("n1")
    assert not is_running(*pids(cluster, "old"))
    assert cluster.outcome(cluster.submit("true")) == "succeeded"
    assert len(list(cluster.cli.home.glob("guards/*/*/boot"))) == 1


def test_stopping_the_unit_moves_jobs_with_their_grace_and_a_second_signal_stops_those_that_may_not_move(cluster):
    save = "trap 'sleep {}; echo {} >> saved; exit 1' {}"
    warning = {"time": "1h", "signal": "USR1@5m"}
    moved = begin(cluster, "moved", first=save.format(0.1, "moved", "TERM"), restarts=1)
    begin(cluster, "warned", first=save.format(0.1, "warned", "USR1"), **warning)
    stays = begin(cluster, "stays", first=save.format(3.5, "stays", "USR1"), restarts=0, **warning)
    saved = cluster.cli.folder / "saved"
    saved.touch()
    cluster.nodes["n1"].send_signal(signal.Signals[UNIT["KillSignal"]])
    eventually(lambda: sorted(saved.read_text().split()) == ["moved", "warned"])
    assert cluster.await_event("task.finished", workload=moved)["ending"] == "stopped"
    assert is_running(*pids(cluster, "stays"))
    assert end_worker(cluster, signal.Signals[UNIT["FinalKillSignal"]]) == 0
    assert "stays" in saved.read_text() and cluster.outcome(stays) == "failed"
    assert not guards_of_commands(cluster.cli.folder)
    let_end(cluster, "moved")
    cluster.start_node("n2")
    assert cluster.outcome(moved) == "succeeded"
