"""Who held how much for how long."""

from math import inf

import pytest

from cohortq.projections.state.cluster import Cluster
from cohortq.projections.views.accounting import UsageTally, row_names_by
from cohortq.services.simulation import Run
from tests.projections.stage import Stage
from tests.services.stories import Story

HOUR = 3600


@pytest.fixture
def stage():
    stage = Stage(now=0.0)
    for name in ("n1", "n2"):
        stage.join(name, {"cpu": 4, "gpu": 2})
    return stage


def periods(events, now, by="user", edges=(-inf, inf)):
    """For each period and name: its jobs, CPU-hours, GPU-hours and mean wait."""
    tally = UsageTally(Cluster(), row_names_by(by), edges)
    for event in events:
        tally.apply(event)
    return [{row["name"]: tuple(row.values())[1:] for row in rows} for rows in tally.rows(now)]


def totals(stage, by="user"):
    return periods(stage.events, stage.now, by)[0]


def test_work_is_totalled_by_user_queue_or_label_with_fractions_and_all_ranks(stage):
    stage.submit("half", user="ana", resources={"cpu": 1, "gpu": 0.5}, labels={"project": "x"})
    stage.submit("gang", user="bo", resources={"cpu": 2, "gpu": 1}, replicas=2, labels={"project": "x"})
    stage.submit("outside", external=True, resources={"gpu": 3})
    stage.wait(2 * HOUR)
    stage.finish("gang")
    stage.wait(HOUR)
    assert totals(stage) == {None: (1, 0, 9, 0), "bo": (1, 8, 4, 0), "ana": (1, 3, 1.5, 0)}
    assert totals(stage, "queue") == {"default": (3, 11, 14.5, 0)}
    assert totals(stage, "label:project") == {"x": (2, 11, 5.5, 0), None: (1, 0, 9, 0)}


def test_work_counts_in_part_in_each_period_that_it_overlaps_and_its_wait_in_the_one_where_it_starts(stage):
    stage.submit("early", user="ana", resources={"cpu": 4}, replicas=2)
    stage.submit("late", user="bo")
    stage.submit("never", user="cy", held=True)
    stage.wait(1.5 * HOUR)
    stage.finish("early")
    stage.wait(HOUR)
    assert periods(stage.events, stage.now, edges=[HOUR / 2, HOUR, 2 * HOUR, 3 * HOUR, 4 * HOUR]) == [
        {"ana": (1, 4, 0, None)},
        {"ana": (1, 4, 0, None), "bo": (1, 0.5, 0, 1.5 * HOUR)},
        {"bo": (1, 0.5, 0, None)},
        {},
    ]


def test_a_group_pays_for_the_bundles_that_it_has_and_the_work_in_it_for_nothing(stage):
    stage.submit("group", user="ana", reserve=True, resources={"gpu": 2}, replicas=2)
    stage.submit("inside", user="bo", group="ana/group", resources={"gpu": 1})
    stage.wait(HOUR)
    stage.kill("n2")
    stage.wait(HOUR)
    assert totals(stage) == {"ana": (1, 0, 6, 0), "bo": (1, 0, 0, 0)}


def test_each_task_of_a_lease_is_charged_to_its_own_job_and_an_array_is_one_job():
    stage = Stage(now=0.0, run_of=lambda workload, index: Run(1 / 64))
    stage.join("n1", {"cpu": 1})
    stage.submit("first", user="ana", array="0-8", labels={"part": "a"})
    stage.submit("second", user="ana", array="0-26", labels={"part": "b"})
    stage.advance()
    assert any(len(event["tasks"]) == 2 for event in stage.events if event["type"] == "lease.extended")
    jobs_and_seconds = {name: (row[0], row[1] * HOUR) for name, row in totals(stage, "label:part").items()}
    assert jobs_and_seconds == {"a": (1, pytest.approx(9 / 64, 1e-3)), "b": (1, pytest.approx(27 / 64, 1e-3))}


def test_a_victim_pays_for_each_attempt_until_it_has_exited_and_its_preemptor_only_from_then():
    story, events = Story(), []

    def then(hours, act, *args, **fields):
        story.now += hours * HOUR
        act(*args, **fields)
        events.extend(story.events)

    def start(name):
        ids = {"grant": story.grant(name).id, "workload": story.job(name).id}
        story.report("n1", type="task.started", indexes=[0], **ids)

    then(0, story.publish, type="quotas.applied", queues={"default": {"quota": {"gpu": 1}, "preempt": True}})
    then(0, story.report, "n1", type="node.joined", node="n1", resources={"gpu": 1})
    then(0, story.submit, "victim", user="ana", resources={"gpu": 1})
    then(0, start, "victim")
    then(2, story.submit, "urgent", user="bo", resources={"gpu": 1}, priority=9)
    then(1, story.finish, "victim", exit_code=143, ending="stopped")
    then(0, start, "urgent")
    then(4, story.finish, "urgent")
    then(0, start, "victim")
    assert periods(events, 8 * HOUR) == [{"ana": (1, 0, 4, 0), "bo": (1, 0, 4, HOUR)}]


def test_a_tally_keeps_nothing_of_work_that_has_ended():
    stage = Stage(run_of=lambda workload, index: Run(5, index % 2))
    stage.join("n1", {"cpu": 2})
    for more in ({}, {"array": "0-5", "retries": 1}, {"replicas": 2}, {"name": "doomed"}):
        stage.submit(**more)
    stage.tell("workload.cancelled", workload="doomed")
    stage.advance()
    tally = UsageTally(Cluster(), row_names_by("user"), [-inf, inf])
    for event in stage.events:
        tally.apply(event)
    assert not tally._jobs and not tally._holdings
