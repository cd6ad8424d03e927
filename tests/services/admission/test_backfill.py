"""Nobody starves."""

import random

import pytest

from cohortq.services.admission.backfill import UNTIMED_PASSING_S
from cohortq.services.explain.explain import explain
from cohortq.services.simulation import VirtualCluster
from cohortq.services.simulation.nodes import Run
from tests.services.stories import Story

LONGEST_S = 200
COHORT = {"own": {"cohort": "lab", "quota": {"cpu": 8}}, "other": {"cohort": "lab", "quota": {"cpu": 8}}}
LENDER = {"own": {"cohort": "lab", "quota": {"cpu": 8}}, "other": {"cohort": "lab", "quota": {"cpu": 0}}}
STRANGERS = {"own": {}, "other": {"strategy": "BestEffortFIFO"}}


@pytest.mark.parametrize("queues", [COHORT, LENDER, STRANGERS])
@pytest.mark.parametrize("streams", [["own"], ["other"], ["own", "other"]])
@pytest.mark.parametrize("limits", [[None], [LONGEST_S], [None, LONGEST_S]])
def test_a_whole_cluster_job_starts_under_an_endless_stream_of_small_ones(queues, streams, limits):
    chance = random.Random(1)
    virtual = VirtualCluster(run_of=lambda workload, index: Run(chance.uniform(50, LONGEST_S)), keep_events=True)
    virtual.publish({"type": "quotas.applied", "queues": queues})
    for node in ("n1", "n2"):
        virtual.join(node, {"cpu": 4})
    job = {"type": "workload.submitted", "command": ["true"]}

    def stream(seconds):
        for _ in range(seconds // 10):
            queue = chance.choice(streams)
            priority = chance.choice([0, 9]) if queue == "other" else 0
            virtual.publish(job | {"queue": queue, "time": chance.choice(limits), "priority": priority})
            virtual.advance(virtual.now + 10)

    stream(300)
    submitted_at = virtual.now
    [receipt] = virtual.publish(job | {"queue": "own", "replicas": 2, "resources": {"cpu": 4}, "priority": 1})
    stream(int(UNTIMED_PASSING_S) + 2 * LONGEST_S + 10)
    starts = [e["time"] for e in virtual.events if e["type"] == "task.started" and e["workload"] == receipt["workload"]]
    # While a job with no limit is expected to take an hour, those with a limit pass too.
    assert starts and starts[0] - submitted_at <= UNTIMED_PASSING_S + len(limits) * LONGEST_S


def test_why_names_the_reservation_and_its_time():
    story = Story(n1={"cpu": 4})
    story.submit("running", resources={"cpu": 2}, time="10m")
    story.submit("wide", resources={"cpu": 4})
    story.submit("long", time="1h")
    explanation = explain(story.cluster, story.job("long").id)
    assert explanation["reason"] == "order"
    assert f"delay wide (job {story.job('wide').id}), which is reserved a start in 10m" in explanation["text"]


def test_a_reservation_binds_other_queues_only_on_the_nodes_that_it_needs():
    story = Story(STRANGERS, large={"cpu": 4}, small={"cpu": 1})
    story.submit("running", queue="own", resources={"cpu": 2}, time="10m")
    story.submit("wide", queue="own", resources={"cpu": 4})
    story.submit("first", queue="other")
    story.submit("second", queue="other")
    assert story.grant("first").placements[0].node.name == "small" and not story.job("second").granted


def test_a_job_that_waits_for_its_own_queue_s_quota_holds_no_room_from_others():
    story = Story({"own": {"quota": {"cpu": 4}}, "other": {}}, n1={"cpu": 6})
    story.submit("running", queue="own", resources={"cpu": 4})
    story.submit("next", queue="own", resources={"cpu": 4})
    story.now += 2 * UNTIMED_PASSING_S
    story.submit("stranger", queue="other", resources={"cpu": 2})
    assert story.job("stranger").granted


def test_removing_a_group_that_lost_its_bundles_frees_what_was_held_for_them():
    story = Story(STRANGERS, doomed={"cpu": 4}, other={"cpu": 4})
    story.submit("group", queue="own", reserve=True, resources={"cpu": 4})
    story.prepare("group", "doomed")
    story.submit("running", queue="other", time="10m")
    story.kill("doomed")
    story.submit("held-back", queue="other")
    assert not story.job("held-back").granted
    story.publish(type="workload.cancelled", workload="group")
    assert story.job("held-back").granted
