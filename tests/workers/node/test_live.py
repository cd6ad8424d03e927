"""Node workers in a real cluster, and the faults that they must ride out."""

import json
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from cohortq.workers.access.health import load_of
from tests.harness import eventually, is_running
from tests.workers.node.relay import Relay

# Notes its id and that of a child in a session of its own, and runs until there is a file named `go`.
UNTIL_GO = (
    "setsid sleep 600 & echo $$ $! > new; mv new pids$COHORTQ_ATTEMPT; echo attempt $COHORTQ_ATTEMPT; "
    "until [ -e go ]; do sleep 0.02; done"
)


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(resources="cpu=2,gpu=2", projector=False, env={"CUDA_VISIBLE_DEVICES": ""})


def sh(cluster, script, **fields):
    return cluster.submit("sh", "-c", script, chdir=str(cluster.cli.folder), **fields)


def await_pids(cluster, attempt=1):
    path = cluster.cli.folder / f"pids{attempt}"
    eventually(path.exists)
    return list(map(int, path.read_text().split()))


def let_go(cluster):
    (cluster.cli.folder / "go").touch()


def all_end(pids):
    return eventually(lambda: not any(map(is_running, pids)))


def endings(cluster, job):
    return [event.get("ending") for event in cluster.events("task.finished", workload=job)]


def test_a_job_gets_its_own_environment_and_devices_and_nothing_of_the_workers(make_server, make_cluster, tmp_path):
    url = make_server(requirepass="s3cret").link.url
    cluster = make_cluster(resources="cpu=4,gpu=2", url=url, projector=False, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    dump = [sys.executable, "-c", "import json, os, sys; json.dump({**os.environ}, open(sys.argv[1], 'w'))", "{}"]
    rich = cluster.submit(*dump, each=[f"{tmp_path}/a b"], env={"A": "1"}, resources={"cpu": 3, "gpu": 2})
    bare = cluster.submit(*dump, each=[f"{tmp_path}/c"])
    assert cluster.outcome(rich) == cluster.outcome(bare) == "succeeded"
    given, plain = (json.loads((tmp_path / name).read_text()) for name in ("a b", "c"))
    ours = {"COHORTQ_JOB": rich, "COHORTQ_NODE": "n1", "COHORTQ_INDEX": "0", "COHORTQ_ATTEMPT": "1"}
    assert (ours | {"A": "1", "CUDA_VISIBLE_DEVICES": "4,6", "OMP_NUM_THREADS": "3"}).items() <= given.items()
    assert (plain["CUDA_VISIBLE_DEVICES"], plain["PATH"]) == ("", cluster.cli.env["PATH"])
    assert "s3cret" not in str([given, plain])


def test_the_ranks_of_a_gang_meet_on_a_port_of_their_own(cluster):
    cluster.start_node("n2")
    script = "echo $PET_NNODES $PET_NODE_RANK $PET_MASTER_ADDR $PET_MASTER_PORT > rank$COHORTQ_RANK"
    assert cluster.outcome(sh(cluster, script, replicas=2, strategy="STRICT_SPREAD")) == "succeeded"
    port = cluster.events("bundle.prepared", bundles=[0])[0]["port"]
    for rank in 0, 1:
        assert (cluster.cli.folder / f"rank{rank}").read_text() == f"2 {rank} 127.0.0.1 {port}\n"


def test_cancelling_a_job_ends_its_children_even_one_that_called_setsid(cluster):
    job = sh(cluster, UNTIL_GO)
    pids = await_pids(cluster)
    cluster.publish({"type": "workload.cancelled", "workload": job})
    assert all_end(pids)
    assert cluster.outcome(job) == "cancelled"


def test_limits_on_time_and_memory_end_a_job_and_are_named_as_the_cause(cluster):
    slow = sh(cluster, "sleep 600", time=0.2)
    hog = "import time; data = b'x' * (80 << 20); time.sleep(600)"
    greedy = cluster.submit(sys.executable, "-c", hog, resources={"memory": "40Mi"})
    assert cluster.outcome(slow) == cluster.outcome(greedy) == "failed"
    assert endings(cluster, slow) + endings(cluster, greedy) == ["timeout", "memory"]


def test_a_job_whose_start_a_worker_took_to_its_grave_still_runs(make_cluster):
    cluster = make_cluster(projector=False, env={"COHORTQ_NODE_TIMEOUT": "3"})
    cluster.nodes["n1"].send_signal(signal.SIGSTOP)
    job = cluster.submit("true")
    cluster.await_event("workload.admitted", workload=job)
    cluster.nodes["n1"].kill()
    cluster.start_node("n2")
    assert cluster.outcome(job) == "succeeded"


def test_a_job_that_ends_while_redis_is_away_succeeds_once_and_the_node_takes_the_next(cluster, server):
    job = sh(cluster, UNTIL_GO)
    pids = await_pids(cluster)
    server.kill()
    let_go(cluster)
    all_end(pids)
    server.start()
    assert cluster.outcome(job) == cluster.outcome(cluster.submit("true")) == "succeeded"
    assert endings(cluster, job) == [None]
    assert len(cluster.events("node.joined")) == 1


def test_a_job_that_ends_while_redis_is_full_is_reported_at_once(cluster, link):
    job = sh(cluster, UNTIL_GO)
    await_pids(cluster)
    link.redis.config_set("maxmemory", 1)
    let_go(cluster)
    assert cluster.outcome(job) == "succeeded"
    assert endings(cluster, job) == [None]


def test_a_job_runs_once_though_it_outlasts_our_timeouts_and_the_wall_clock_jumps(make_cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time; real = time.time\n"
        f"time.time = lambda: real() + 3600 * (os.path.exists('{tmp_path}/on') - os.path.exists('{tmp_path}/back'))"
    )
    cluster = make_cluster(projector=False, env={"COHORTQ_NODE_TIMEOUT": "3", "PYTHONPATH": str(tmp_path)})
    job = sh(cluster, "touch on; sleep 2; mv on back; sleep 2", time="30m")
    assert cluster.outcome(job) == "succeeded"
    assert len(cluster.events("task.started", workload=job)) == 1
    assert not cluster.events("node.lost")


def test_a_node_whose_connections_go_silent_connects_again_and_takes_work(make_cluster, server):
    cluster = make_cluster(nodes=0, projector=False)
    with Relay(server.socket) as relay:
        cluster.start_node("n1", env={"COHORTQ_URL": relay.url})
        assert cluster.outcome(cluster.submit("true")) == "succeeded"
        relay.silence()
        assert cluster.outcome(cluster.submit("true")) == "succeeded"


def test_a_node_that_was_declared_dead_kills_the_attempt_that_restarted_elsewhere_and_serves_again(make_cluster):
    cluster = make_cluster(projector=False, env={"COHORTQ_NODE_TIMEOUT": "3"})
    job = sh(cluster, UNTIL_GO)
    stale = await_pids(cluster)
    cluster.nodes["n1"].send_signal(signal.SIGSTOP)
    cluster.await_event("node.lost")
    cluster.start_node("n2", "cpu=1")
    await_pids(cluster, attempt=2)
    cluster.nodes["n1"].send_signal(signal.SIGCONT)
    assert all_end(stale)
    let_go(cluster)
    assert cluster.outcome(job) == cluster.outcome(cluster.submit("true", resources={"cpu": 2})) == "succeeded"


def test_a_node_stops_and_names_the_attempts_that_a_failover_forgot(make_cluster, server):
    cluster = make_cluster(nodes=0, projector=False)
    node = cluster.start_node("n1", stderr=subprocess.PIPE)
    [journal] = server.folder.rglob("*.incr.aof")
    replicated = journal.read_bytes()
    job = sh(cluster, UNTIL_GO)
    pids = await_pids(cluster)
    server.kill()
    journal.write_bytes(replicated)
    server.start()
    assert all_end(pids)
    assert any(f"Stopped: job {job} index 0 attempt 1" in line for line in node.stderr)
    eventually(lambda: len(cluster.events("node.joined")) == 2)
    assert f"Stopped: job {job} index 0 attempt 1" in cluster.cli("status", check=False).stdout
    assert cluster.outcome(cluster.submit("true")) == "succeeded"


def test_the_first_sigterm_drains_a_node(cluster):
    job = sh(cluster, UNTIL_GO)
    await_pids(cluster)
    cluster.nodes["n1"].terminate()
    cluster.await_event("node.cordoned")
    let_go(cluster)
    assert cluster.nodes["n1"].wait(60) == 0
    assert cluster.outcome(job) == "succeeded"
    assert cluster.await_event("node.lost")["node"] == "n1"


def test_the_second_sigterm_stops_a_node_and_its_job_restarts_elsewhere(cluster):
    job = sh(cluster, UNTIL_GO)
    pids = await_pids(cluster)
    cluster.nodes["n1"].terminate()
    cluster.await_event("node.cordoned")
    cluster.nodes["n1"].terminate()
    assert cluster.nodes["n1"].wait(60) == 0
    assert not any(map(is_running, pids))
    let_go(cluster)
    cluster.start_node("n2")
    assert cluster.outcome(job) == "succeeded"


def test_an_idle_node_leaves_even_if_redis_is_gone(cluster, server):
    server.kill()
    cluster.nodes["n1"].terminate()
    assert cluster.nodes["n1"].wait(60) == 0


def test_a_node_with_a_full_disk_is_cordoned_until_it_can_write_and_its_jobs_run_elsewhere(cluster):
    def limit_files_to(size):
        worker = psutil.Process(cluster.nodes["n1"].pid)
        for process in worker, *worker.children():
            process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    assert cluster.outcome(cluster.submit("false")) == "failed"
    limit_files_to(0)
    job = cluster.submit("true", array="1-20", retries=0, restarts=0)
    assert "can't start a job" in cluster.await_event("node.cordoned", node="n1")["reason"]
    cluster.start_node("n2")
    assert cluster.outcome(job) == "succeeded"
    limit_files_to(resource.RLIM_INFINITY)
    cluster.await_event("node.uncordoned", node="n1")


@pytest.mark.timeout(400)
def test_an_array_of_thousands_with_a_mistyped_command_fails_and_cordons_nothing(cluster):
    job = cluster.submit("pyhton", array="1-2000")
    eventually(lambda: not load_of(cluster.link).workloads, timeout_s=300)
    assert cluster.outcome(job) == "failed"
    finished = cluster.events("task.finished", exit_code=127, ending="unstartable")
    assert sum(len(event["indexes"]) for event in finished) == 2000
    assert not cluster.events("node.cordoned")


def test_a_node_with_a_wrong_taint_is_refused(cluster):
    assert "effect" in cluster.cli.refusal("worker", "node", "--name", "n2", "--taint", "a=b:Sometimes")
