"""Schedulers and servers die, pause and are replaced, and every accepted job still has one outcome."""

import resource
import signal
import subprocess

import psutil
import pytest

from cohortq.events.errors import Refused
from cohortq.workers.access.health import durability_of, leader_of
from cohortq.workers.access.presence import present
from tests.harness import PATIENCE_S, Cli, eventually, waiting_for


def leader_and_standby(cluster):
    eventually(lambda: len(present(cluster.link, "scheduler:")) == 2)
    name = eventually(lambda: leader_of(cluster.link))
    return sorted(cluster.schedulers, key=lambda process: not name.endswith(f":{process.pid}"))


def test_a_standby_takes_over_from_a_killed_leader_and_running_jobs_go_on(make_cluster, tmp_path):
    cluster = make_cluster(schedulers=2, projector=False)
    leader, standby = leader_and_standby(cluster)
    running = cluster.submit(*waiting_for(tmp_path / "go"))
    cluster.await_event("task.started", workload=running)
    leader.kill()
    (tmp_path / "go").touch()
    assert cluster.outcome(cluster.submit("true")) == cluster.outcome(running) == "succeeded"
    assert len(cluster.events("task.started", workload=running)) == 1
    assert cluster.events("term.started")[-1]["scheduler"].endswith(f":{standby.pid}")
    cluster.cli("replay", "--verify")


def test_a_paused_leader_wakes_to_write_nothing_and_stands_by(make_cluster):
    cluster = make_cluster(nodes=0, projector=False, schedulers=2)
    paused, standby = leader_and_standby(cluster)
    paused.send_signal(signal.SIGSTOP)
    cluster.submit("true", name="once")  # The paused leader's blocked read has been given this message too.
    paused.send_signal(signal.SIGCONT)
    cluster.submit("true", name="next")
    standby.terminate()
    assert standby.wait() == 0
    cluster.submit("true", name="last")
    assert [event["name"] for event in cluster.events("workload.submitted")] == ["once", "next", "last"]
    assert cluster.events("term.started")[-1]["scheduler"].endswith(f":{paused.pid}")


def test_idle_workers_take_the_next_job_after_redis_restarts(cluster, server):
    server.restart()
    assert cluster.cli("run", "--", "echo", "hi").stdout == "hi\n"
    assert all(worker.poll() is None for worker in (*cluster.schedulers, cluster.projector, cluster.nodes["n1"]))
    assert not cluster.events("node.lost")


def test_a_leader_whose_log_lost_its_tail_goes_on_from_what_survived(make_cluster):
    cluster = make_cluster(nodes=0, projector=False)
    cluster.submit("true", name="kept")
    lost = cluster.submit("true", name="lost", key="k")
    server, log = cluster.link.redis, cluster.link.keys.log
    survivors = server.xrange(log, max=f"{int(lost) - 1}-0")
    rewrite = server.pipeline().delete(log)
    for entry_id, fields in survivors:
        rewrite.xadd(log, fields, id=entry_id)
    rewrite.execute()
    cluster.submit("true", name="again", key="k")
    assert [event["name"] for event in cluster.events("workload.submitted")] == ["kept", "again"]


def test_a_full_redis_refuses_new_work_clearly_and_recovers(cluster):
    cluster.link.redis.config_set("maxmemory", 1)
    with pytest.raises(Refused, match="out of memory"):
        cluster.submit("true")
    assert "maxmemory" in " ".join(cluster.cli.json("status")["problems"])
    cluster.link.redis.config_set("maxmemory", 0)
    assert cluster.outcome(cluster.submit("true")) == "succeeded"


@pytest.mark.parametrize("appendfsync", ["everysec", "always"])
def test_a_redis_with_a_full_disk_takes_no_new_work_and_recovers(make_server, make_cluster, tmp_path, appendfsync):
    def limit_files_to(size):
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    server = make_server(appendfsync=appendfsync)
    cluster = make_cluster(url=server.url)
    running = cluster.submit(*waiting_for(tmp_path / "go"))
    cluster.await_event("task.started", workload=running)
    cluster.projector.send_signal(signal.SIGSTOP)  # So that it has something to write once the disk is full.
    queued = cluster.submit("true")
    limit_files_to(0)
    if appendfsync == "always":  # The server exits sooner than acknowledge a write that it can't keep.
        server.process.wait(PATIENCE_S)
    else:
        eventually(lambda: durability_of(server.link).writes_fail)
    cluster.projector.send_signal(signal.SIGCONT)
    (tmp_path / "go").touch()
    if appendfsync == "always":
        assert "out of reach" in cluster.cli.refusal("submit", "true")
        server.start()
    else:
        assert "can't write to its disk" in cluster.cli("status", check=False).stdout
        submit = cluster.cli.start("submit", "true", stderr=subprocess.PIPE)
        assert "File too large" in submit.stderr.readline()
        limit_files_to(resource.RLIM_INFINITY)
        assert submit.wait(PATIENCE_S) == 0
    assert cluster.outcome(running) == cluster.outcome(queued) == "succeeded"
    assert cluster.cli("run", "--", "echo", "hi").stdout == "hi\n"


SHIFTED_CLOCK = """
import pathlib, time
real, shift = time.time, pathlib.Path(__file__).with_name("shift")
time.time = lambda: real() + int(shift.read_text())
"""


def test_a_jump_of_the_wall_clock_kills_no_node_and_times_out_no_job(make_cluster, tmp_path):
    def shift(seconds):
        (tmp_path / "draft").write_text(str(seconds))
        (tmp_path / "draft").replace(tmp_path / "shift")

    def await_sweeps():
        stream = cluster.link.keys.orders(ghost := f"node-{next(ghosts)}")
        eventually(lambda: cluster.link.redis.publish(cluster.link.keys.heartbeats, ghost) and exists(stream))

    (tmp_path / "sitecustomize.py").write_text(SHIFTED_CLOCK)
    shift(0)
    cluster = make_cluster(projector=False, env={"PYTHONPATH": str(tmp_path)})
    ghosts, exists = iter(range(2)), cluster.link.redis.exists
    job = cluster.submit(*waiting_for(tmp_path / "go"), time="10m")
    cluster.await_event("task.started", workload=job)
    for seconds in (3600, -3600):
        shift(seconds)
        await_sweeps()
        assert cluster.outcome(cluster.submit("true")) == "succeeded"
    (tmp_path / "go").touch()
    assert cluster.outcome(job) == "succeeded"
    assert not cluster.events("node.lost")
    times = [event["time"] for event in cluster.events()]
    assert times == sorted(times) and times[-1] - times[0] < 1800


def test_a_scheduler_refuses_a_server_that_can_evict(make_server, tmp_path):
    cli = Cli(tmp_path, make_server(maxmemory_policy="allkeys-lru").url)
    assert "allkeys-lru" in cli.refusal("worker", "scheduler")
    status = cli("status", check=False)
    assert status.returncode == 1 and "noeviction" in status.stdout


def test_a_server_out_of_reach_is_named_without_its_password(cli, tmp_path):
    for command in (["worker", "scheduler"], ["worker", "projector"], ["status"]):
        message = cli.refusal(*command, "--url", f"unix://:hunter2@{tmp_path}/none")
        assert "out of reach" in message and "hunter2" not in message
