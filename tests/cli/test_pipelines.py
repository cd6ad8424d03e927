"""Pipelines and single tasks, on a real cluster."""

import os
from subprocess import PIPE

from tests.harness import PATIENCE_S, eventually

PIPELINE = """
jobs:
  - {name: report, command: [echo, done], after: [fit]}
  - {name: fit, command: [sh, -c, "echo fit $COHORTQ_INDEX"], array: 0-2, after_each: prep}
  - {name: first, command: ["true"], after: "prep[0]"}
  - {name: prep, command: [sh, -c, "test -e mended || test $COHORTQ_INDEX != 1"], array: 0-2}
"""


def test_a_pipeline_that_fails_in_one_task_is_run_again_from_there(cluster, tmp_path):
    cli = cluster.cli
    (tmp_path / "pipeline.yaml").write_text(PIPELINE)
    assert "cohortq rerun --failed --downstream" in cli("run", tmp_path / "pipeline.yaml", check=False).stdout
    assert "2 of 3 succeeded, 1 failed; It was to run after prep[1], which failed." in cli("list", "-a").stdout
    assert "It was to run after prep[1], which failed." in cli("why", "fit_1").stdout
    assert [cli.json("show", f"fit[{index}]")["state"] for index in (1, 2)] == ["failed", "succeeded"]
    assert cli("logs", "fit[2]").stdout == "fit 2\n"
    assert "is one task" in cli.refusal("events", "--job", "fit[2]")

    prep = cli.json("show", "prep")["id"]
    assert "fit, report. --downstream" in cli("rerun", "prep[1]").stderr
    (tmp_path / "mended").touch()
    ids = cli("rerun", "--failed", "--downstream", prep).stdout.split()
    done = cli.json("wait", *ids)["jobs"]
    assert [(each["name"], each.get("tasks", {}).get("total")) for each in done] == [
        ("prep", 1),
        ("fit", 1),
        ("report", None),
    ]


def test_a_task_is_signalled_requeued_followed_and_cancelled_while_its_array_goes_on(make_cluster):
    cluster = make_cluster(resources="cpu=2,gpu=2")
    cli = cluster.cli
    script = "trap 'echo got it' USR1; seq 100000; echo attempt $COHORTQ_ATTEMPT; while :; do sleep 0.05; done"
    cli.submit("--name", "sweep", "--array", "0-1", "--gpus", 1, "--time", "2h", "--", "sh", "-c", script)
    later = cli.submit("--begin", "in 1h", "--priority", 7, "--", "true")
    other = cluster.submit("true", user="somebody-else", held=True)
    eventually(lambda: cli("logs", "sweep[1]", "--tail", 2).stdout == "100000\nattempt 1\n")
    header, sweep, waiting = map(str.split, cli("list", "--mine").stdout.splitlines())
    assert header[6:9] == ["LEFT", "GPUS", "PRIORITY"] and sweep[sweep.index("0") - 1] == "1"
    assert waiting[6:10] == ["-", "-", "7", "begin:"]

    follower = cli.start("logs", "-f", "--tail", 1, "sweep_1", stdout=PIPE)
    assert follower.stdout.readline() == "attempt 1\n"
    cli("signal", "sweep[1]", "USR1")
    assert follower.stdout.readline() == "got it\n"
    cli("requeue", "sweep[1]")
    assert "attempt 2\n" in iter(follower.stdout.readline, "")
    assert [each["state"] for each in cli.json("cancel", "sweep[1]")["jobs"]] == ["cancelled"]
    assert follower.wait(PATIENCE_S) == os.EX_OK
    assert cli("wait", "sweep[1]", check=False).returncode == 1

    assert "but not both" in cli.refusal("cancel", "--mine", "sweep")
    assert [each["id"] for each in cli.json("cancel", "--mine", "--state", "pending")["jobs"]] == [later]
    assert "Cancelled 1 job." in cli("cancel", "--mine", "--queue", "default").stderr
    assert [each["id"] for each in cli.json("list")] == [other]


def test_cancelling_by_state_chooses_among_the_tasks_of_an_array_that_has_begun(make_cluster):
    cli = make_cluster(resources="cpu=2").cli
    cli.submit("--name", "sweep", "--array", "0-150003", "--", "sleep", 600)
    eventually(lambda: cli.json("show", "sweep")["tasks"]["running"] == 2)
    assert cli("cancel", "--mine", "--state", "running").stderr == "Cancelled 2 tasks.\n"
    eventually(lambda: cli.json("show", "sweep[3]")["state"] == cli.json("show", "sweep[2]")["state"] == "running")
    [sweep] = cli.json("cancel", "--mine", "--state", "pending")["jobs"]
    assert sweep["tasks"].items() >= {"running": 2, "pending": 0, "cancelled": 150_002}.items()
