"""`list`, `show`, `nodes`, `queues` and `completion`, against a real projector."""

import json
import os
import re
import subprocess

import pytest
from click.testing import CliRunner

from cohortq.cli.commands.events import events
from cohortq.events.moments import format_time
from cohortq.workers.access.history import History
from cohortq.workers.access.presence import count_present
from cohortq.workers.access.views import PROJECTOR, Views
from tests.harness import PATIENCE_S, eventually
from tests.projections.stage import Stage


@pytest.fixture
def viewed(make_cluster):
    """Only a projector. The log comes from a stage."""
    return make_cluster(nodes=0, schedulers=0)


@pytest.fixture
def stage(viewed):
    stage = Stage()
    stage.join("n1", {"cpu": 2, "gpu": 2})
    stage.send([{"type": "node.gpus_occupied", "devices": [1]}], stage.cluster.nodes.by_name["n1"].incarnation)
    stage.tell("quotas.applied", queues={name: {"cohort": "lab", "quota": {"cpu": 1}} for name in ("ml", "web")})
    stage.finish(stage.submit("done", queue="web", user="bo"))
    stage.submit("train", queue="ml", user="ana", resources={"cpu": 2}, command=["python", "a b.py"])
    stage.submit("serve", queue="web", user="bo")
    stage.write_to(viewed.link)
    eventually(lambda: Views(viewed.link).position() == stage.written.seq)
    return stage


def test_a_job_is_listed_as_soon_as_it_is_submitted(cluster):
    job = cluster.submit("true", held=True)
    [listed] = cluster.cli.json("list")
    assert listed["id"] == job and listed == cluster.cli.json("show", job)
    assert {"id", "name", "user", "queue", "state", "exit_code", "attempts", "nodes"} <= listed.keys()


def test_list_shows_unfinished_jobs_and_can_be_narrowed(viewed, stage):
    def names(*flags):
        return [job["name"] for job in viewed.cli.json("list", *flags)]

    assert names() == ["train", "serve"]
    assert names("--all", "--user", "bo") == ["done", "serve"]
    assert names("--queue", "web", "--state", "SUCCEEDED") == ["done"]
    assert "Did you mean 'web'?" in viewed.cli.refusal("list", "--queue", "wbe")


def test_the_table_is_bounded_and_json_is_complete(viewed, stage):
    stage.publish(*[{"type": "workload.submitted", "queue": "ml", "command": ["true"]}] * 150)
    stage.write_to(viewed.link)
    shown = viewed.cli("list")
    assert len(shown.stdout.splitlines()) == 101 and "52 more" in shown.stderr
    assert "train" in shown.stdout.splitlines()[1] and "quota" in shown.stdout.splitlines()[-1]
    assert len(viewed.cli.json("list")) == 152


def test_show_nodes_and_queues_say_it_in_words(viewed, stage):
    assert "python 'a b.py'" in viewed.cli("show", "ana/train").stdout
    assert "GPU 1 occupied by other processes" in viewed.cli("nodes").stdout
    rows = [line.split() for line in viewed.cli("queues").stdout.splitlines()]
    assert rows[-2:] == [
        ["ml", "lab", "Backfill", "0", "1", "cpu", "1", "2", "1", "0"],
        ["web", "lab", "Backfill", "1", "0", "cpu", "1", "0", "0", "1"],
    ]


def test_watch_prints_again_when_something_changes(viewed, stage):
    watching = viewed.cli.start("list", "--watch", "--json", stdout=subprocess.PIPE)
    assert "train" in watching.stdout.readline()
    stage.finish("train")
    stage.write_to(viewed.link)
    assert any("train" not in line for line in watching.stdout)


def test_a_rebuild_beside_a_running_projector_gives_the_same_views_and_the_first_takes_over_again(viewed, stage):
    before, owner = viewed.cli.json("list", "--all"), viewed.link.keys("views-owner")
    first_owner, rebuilding = viewed.link.redis.get(owner), viewed.start_projector("--rebuild")
    eventually(lambda: viewed.link.redis.get(owner) != first_owner)
    eventually(lambda: viewed.cli.json("list", "--all") == before)
    rebuilding.kill()
    eventually(lambda: count_present(viewed.link, PROJECTOR) == 1)
    stage.finish("train")
    stage.write_to(viewed.link)
    assert viewed.cli.json("show", "ana/train")["state"] == "succeeded"


def test_the_projector_rides_out_a_restart_of_redis(viewed, stage, server):
    server.restart()
    stage.finish("train")
    stage.write_to(server.link)
    assert Views(server.link).wait("train", 60)["state"] == "succeeded"


def test_the_projector_goes_on_once_a_full_redis_has_room_again(make_cluster):
    cluster, stage = make_cluster(nodes=0, schedulers=0, projector=False), Stage()
    stage.submit("train")
    stage.write_to(cluster.link)
    cluster.link.redis.config_set("maxmemory", 1)
    projector = cluster.start_projector(stderr=subprocess.PIPE)
    assert any("out of memory" in line for line in projector.stderr)
    cluster.link.redis.config_set("maxmemory", 0)
    assert cluster.cli.json("show", "train")["state"] == "pending"


def test_the_completion_script_completes_commands(cli):
    assert "_COHORTQ_COMPLETE" in cli("completion", "bash").stdout
    asked = {"_COHORTQ_COMPLETE": "bash_complete", "COMP_WORDS": "cohortq que", "COMP_CWORD": "1"}
    assert cli(env=asked).stdout.split() == ["plain,queues"]


@pytest.mark.parametrize("command", ["events --follow", "list --watch", "logs --follow bo/serve"])
def test_a_follower_ends_with_its_reader_though_it_has_nothing_to_write(viewed, stage, command):
    following = viewed.cli.start(*command.split(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert os.read(following.stdout.fileno(), 1 << 16)
    following.stdout.close()
    assert following.wait(PATIENCE_S) == 141


def test_a_dead_node_has_nothing_free_and_keeps_only_a_users_cordon(viewed, stage):
    def row():
        stage.write_to(viewed.link)
        return re.split(" {2,}", viewed.cli("nodes").stdout.splitlines()[-1])

    stage.join("n2", {"cpu": 1, "gpu": 1}, labels={"zone": "a"})
    draining = {"type": "node.cordoned", "reason": "Its worker is draining."}
    stage.send([draining], stage.cluster.nodes.by_name["n2"].incarnation)
    stage.tell("node.cordoned", node="n2", reason="New fan.")
    assert row()[3:] == ["1 of 1", "-", "1 of 1", "Its worker is draining; New fan; zone=a"]

    stage.kill("n2")
    assert row() == ["n2", "dead", "0", "-", "-", "-", "New fan; zone=a"]
    node = viewed.cli.json("nodes")[-1]
    assert (node["reason"], node["free"], node["gpus"][0]["free"]) == ("New fan.", {"cpu": 0, "gpu": 0}, 0)


def test_events_finds_the_latest_job_of_a_name_in_the_views_or_else_in_the_log(viewed, stage, monkeypatch):
    def found():
        flags = "--job", "bo/done", "--type", "workload.submitted", "--json", "--url", viewed.url
        return json.loads(CliRunner().invoke(events, flags, catch_exceptions=False).stdout)["workload"]

    again = stage.submit("done", queue="web", user="bo")
    stage.write_to(viewed.link)
    with monkeypatch.context() as patch:
        patch.delattr(History, "state_at")
        assert found() == again
    viewed.projector.kill()
    eventually(lambda: not count_present(viewed.link, PROJECTOR))
    assert found() == again


def test_events_that_are_filtered_out_still_lend_their_names_and_causes(cli, tmp_path):
    stage = Stage()
    stage.join("n1", {"cpu": 1})
    stage.finish(job := stage.submit("train"))
    export = stage.export(tmp_path / "log.jsonl")

    [ended] = cli("events", export, "--type", "workload.ended").stdout.splitlines()

    assert f"job {job} (train)" in ended and ended.endswith(" task.finished)")
    assert ended in cli("events", export).stdout.splitlines()


def test_show_says_when_a_long_job_reaches_its_limit_and_how_it_is_warned(viewed, stage):
    stage.submit("long", queue="ml", resources={}, time="3d", signal="USR1@5m", lost_after="30m")
    stage.write_to(viewed.link)
    shown, job = viewed.cli("show", "long").stdout, viewed.cli.json("show", "long")
    assert f"3d, which it reaches at {format_time(job['started_at'] + 3 * 86400)}" in shown
    assert "USR1, 5m before its time limit" in shown and re.search("lost after +30m", shown)
    assert (job["signal"], job["lost_after_s"]) == ({"name": "USR1", "before_s": 300}, 1800)
