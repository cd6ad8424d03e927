"""What users are told of work that lost its place."""

from cohortq.services.explain.explain import explain
from tests.projections.stage import Stage
from tests.services.stories import Story


def test_a_group_that_lost_a_bundle_lists_the_nodes_that_it_has_and_says_why_they_will_not_do():
    stage = Stage()
    for name in "n1", "n2":
        stage.join(name, {"cpu": 4})
    group = stage.submit("g", reserve=True, replicas=2, strategy="STRICT_SPREAD")
    stage.kill("n2")
    assert stage.jobs()["g"]["nodes"] == ["n1"]
    assert "as STRICT_SPREAD beside its bundles on n1" in explain(stage.cluster, group)["text"]


def test_why_names_what_sent_a_job_back(cli, tmp_path):
    stage = Stage()
    stage.join("n1", {"cpu": 1})
    stage.submit("train")
    stage.tell("node.cordoned", node="n1", drain=True)
    told = cli("why", "train", "--from", stage.export(tmp_path / "log.jsonl")).stdout
    assert "Requeued. Its node or queue was drained." in told


def test_a_victim_that_has_yet_to_exit_is_not_said_to_be_running():
    story = Story({"team": {"quota": {"cpu": 1}, "preempt": True}}, n1={"cpu": 1})
    story.submit("low", queue="team")
    story.submit("high", queue="team", priority=1)
    assert explain(story.cluster, story.job("low").id)["text"] == "It was preempted, and is exiting."
