"""`cohortq logs`."""

import random
import subprocess


def test_logs_prints_each_task_attempt_and_stream_and_can_pick_one(cluster):
    script = "echo out $COHORTQ_INDEX $COHORTQ_ATTEMPT; echo err >&2; [ $COHORTQ_ATTEMPT = 2 ]"
    job = cluster.submit("sh", "-c", script, array="9-10", retries=1)
    cluster.outcome(job)
    everything = cluster.cli("logs", job)
    assert everything.stdout == "out 9 1\nout 9 2\nout 10 1\nout 10 2\n"
    assert "==> index 10, attempt 2, on n1 <==\nerr\n" in everything.stderr
    assert cluster.cli("logs", job, "--index", 10, "--attempt", 1).stdout == "out 10 1\n"
    assert "has no task 3" in cluster.cli.refusal("logs", job, "--index", 3)

    cluster.nodes["n1"].kill()
    assert "node n1" in cluster.cli.refusal("logs", job)


def test_following_waits_for_the_start_and_passes_binary_output_to_another_machine(cluster, tmp_path):
    data = random.Random(0).randbytes(3 << 20)
    (tmp_path / "data").write_bytes(data)
    script = "echo first; until [ -e go ]; do sleep 0.02; done; cat data"
    job = cluster.submit("sh", "-c", script, chdir=str(tmp_path), held=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": False}
    follower = cluster.cli.start("logs", "-f", job, env={"COHORTQ_HOME": str(tmp_path / "elsewhere")}, **pipes)
    assert b"hasn't started yet" in follower.stderr.readline()
    cluster.publish({"type": "workload.updated", "workload": job, "held": False})
    assert follower.stdout.readline() == b"first\n"
    (tmp_path / "go").touch()
    assert follower.stdout.read() == data
    assert follower.wait(60) == 0


def test_output_outlives_down_and_up(cli):
    job = cli.submit("--", "echo", "kept")
    cli("wait", job)
    cli("down")
    cli("up", "--detach")
    assert cli("logs", job).stdout == "kept\n"
