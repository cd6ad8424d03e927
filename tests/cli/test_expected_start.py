"""`why`, `--dry-run`, `list --start` and `run` say when a job is expected to start."""

import subprocess

import pytest

from cohortq.workers.access.history.present import standing_from_projector
from tests.harness import eventually


def test_each_command_gives_the_same_estimate_with_a_projector_or_without_or_from_an_export(cluster, tmp_path):
    cli = cluster.cli
    hog = cluster.submit("sleep", "600", name="hog", resources={"cpu": 2}, time=600, env={"SECRET": "hush-hush"})
    due = pytest.approx(cluster.await_event("task.started", workload=hog)["time"] + 600, abs=0.01, rel=0)
    cluster.submit("true", name="next", resources={"cpu": 2}, time=300, user=cluster.link.user)
    cluster.submit("true", name="held", held=True)
    eventually(lambda: standing_from_projector(cluster.link, "held"))

    answer = cli.json("why", "next")
    assert (answer["expected_start"], answer["place_in_line"]) == (due, 1)
    assert "hush-hush" not in str(answer)
    listed = {each["name"]: each["expected_start"] for each in cli.json("list", "--start")}
    assert listed == {"hog": None, "next": due, "held": None}
    table = cli("list", "--start")
    assert "EXPECTED START" in table.stdout and "unknown" in table.stdout and "estimates" in table.stderr

    run = cli.start("run", "--name", "third", "--cpus", "2", "--", "true", stderr=subprocess.PIPE, text=True)
    assert "waits" in run.stderr.readline()
    assert "number 2 in line. It is expected to start in about" in run.stderr.readline()
    cli("cancel", "third")
    run.communicate()

    elsewhere = {"TZ": "XXX-11"}  # The projector writes times in the asker's zone, and not in its own.
    rehearsal = "submit", "--dry-run", "--json", "--cpus", "2", "--", "true"
    with_projector = cli("why", "next", env=elsewhere).stdout, cli.json(*rehearsal)
    cluster.projector.kill()
    cluster.projector.wait()
    without = cli("why", "next", env=elsewhere).stdout, cli.json(*rehearsal)
    assert with_projector[0].split(", at ")[-1] == without[0].split(", at ")[-1]
    for _, dry_run in with_projector, without:
        assert dry_run["expected_start"] == dry_run["jobs"][0]["expected_start"]
        assert dry_run["expected_start"] - 300 == due
    (tmp_path / "log.jsonl").write_text(cli("events", "--json").stdout)
    assert cli.json("why", "next", "--from", tmp_path / "log.jsonl")["expected_start"] == due
