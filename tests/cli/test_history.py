import json
import subprocess
import sys

import pytest

from cohortq import Client
from tests.harness import ROOT, eventually


def test_an_export_replays_verifies_and_holds_no_environment_or_payload(make_cluster, cli, tmp_path):
    cluster = make_cluster(resources="cpu=2,gpu=2", env={"COHORTQ_LOG_EVENTS": "10"})
    cluster.cli("run", "--name", "train", "--gpus", "1", "--env", "FLAG=hush-1", "--", "true", env={"KEY": "hush-2"})
    with Client(cluster.url) as client:
        assert client.submit(str.upper, "hush-3").result() == "HUSH-3"
        assert list(client.map(abs, range(20))) == list(range(20))
    eventually(lambda: not cluster.link.redis.xrange(cluster.link.keys.log, "1-0", "1-0"))

    exported = cluster.cli("events", "--json", env={"COHORTQ_HOME": str(tmp_path / "another-machine")}).stdout

    seqs = [json.loads(line)["seq"] for line in exported.splitlines()]
    assert seqs == list(range(1, len(seqs) + 1))
    assert "hush" not in exported.lower()
    (tmp_path / "log.jsonl").write_text(exported)
    assert "train" in cli("replay", "log.jsonl").stdout
    assert cli.json("replay", "log.jsonl", "--verify")["verified"]
    assert cluster.cli.json("replay", "--verify")["verified"]

    def billed():
        example = [sys.executable, ROOT / "examples" / "gpu_hours.py"]
        return subprocess.run(example, env=cluster.cli.env, cwd=tmp_path, capture_output=True, check=True).stdout

    assert billed() == billed() and billed().startswith(b"default")


def test_what_if_with_unchanged_quotas_reproduces_the_order_and_the_waits(cluster, tmp_path):
    queues = {"a": {"cohort": "lab", "quota": {"cpu": 1}}, "b": {"cohort": "lab", "quota": {"cpu": 1}}}
    (tmp_path / "quotas.json").write_text(json.dumps({"queues": queues}))
    cluster.publish({"type": "quotas.applied", "queues": queues})
    jobs = [
        cluster.submit("sleep", seconds, queue=queue, priority=priority, resources={"cpu": cpus})
        for seconds, queue, priority, cpus in [
            ("0.6", "a", 0, 1), ("0.4", "a", 0, 1), ("0.3", "b", 0, 2), ("0.5", "a", 5, 1), ("0.3", "b", 0, 1)
        ]
    ]  # fmt: skip
    assert [cluster.outcome(job) for job in jobs] == ["succeeded"] * len(jobs)
    admitted_at = {event["seq"]: event["time"] for event in cluster.events("workload.admitted")}
    start_up_s = max(event["time"] - admitted_at[event["grant"]] for event in cluster.events("task.started"))

    comparison = cluster.cli.json("replay", "--with", "quotas.json")

    assert comparison["same_order"]
    for name, happened in comparison["happened"]["queues"].items():
        for figure in ("mean_wait_s", "worst_wait_s"):
            assert comparison["what_if"]["queues"][name][figure] == pytest.approx(
                happened[figure], abs=start_up_s + 1e-3
            )


def test_following_rides_out_a_restart_of_redis(cluster, server):
    following = cluster.cli.start("events", "-f", "--type", "workload.submitted", stdout=subprocess.PIPE)
    cluster.submit("true", name="before")
    assert "before" in following.stdout.readline()

    server.restart()
    cluster.submit("true", name="after")

    assert "after" in following.stdout.readline()
