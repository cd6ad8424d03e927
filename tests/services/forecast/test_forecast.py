"""Expected starts come from playing the real core forward."""

import random

import pytest

from cohortq.projections.snapshot import copy_of_unfinished
from cohortq.services.dry_run import dry_run
from cohortq.services.forecast.estimates import estimate_for
from cohortq.services.forecast.playing import forecast
from cohortq.services.replay.invariants import violations
from cohortq.services.simulation import Run, VirtualCluster
from tests.services.histories import history_of
from tests.services.stories import Story

HOUR = 3600


def estimates(story, *names, **options):
    ids = [story.job(name).id for name in names]
    ahead = forecast(copy_of_unfinished(story.cluster), story.now, ids, **options)
    return [estimate_for(ahead, each) for each in ids]


def starts(story, *names):
    return [each["expected_start"] for each in estimates(story, *names)]


def test_jobs_are_expected_to_start_as_those_before_them_reach_their_limits():
    story = Story(n1={"cpu": 1})
    for name, time in ("running", 600), ("second", 300), ("third", 300):
        story.submit(name, time=time)
    story.now = 100
    second, third = estimates(story, "second", "third")
    assert [(each["expected_start"], each["place_in_line"]) for each in (second, third)] == [(600, 1), (900, 2)]
    assert third["estimate"].startswith("It is number 2 in line. It is expected to start in about 13m 20s, at ")
    assert "an estimate" in third["estimate"]


def test_one_forecast_has_every_start_and_end():
    story = Story(n1={"cpu": 2})
    story.submit("sweep", array="0-3", time=100)
    story.submit("report", after=["sweep"], time=50, external=True)
    story.submit("last", after=["report"], time=10)
    sweep, report, last = (story.job(name).id for name in ("sweep", "report", "last"))
    ahead = forecast(story.cluster, 0)
    assert ahead["starts"] == {sweep: 100, report: 200, last: 250}
    assert ahead["ends"] == {sweep: 200, report: 250, last: 260}


@pytest.mark.parametrize("is_down", [False, True])
def test_a_job_is_expected_after_the_maintenance_that_it_would_run_into(is_down):
    story = Story(n1={"cpu": 1})
    story.publish(type="node.cordoned", node="n1", **{"from": HOUR, "for": HOUR})
    story.submit("long", time=2 * HOUR)
    if is_down:
        story.reach_deadline()
        story.kill("n1")
    assert starts(story, "long") == [2 * HOUR]


def test_gangs_groups_and_the_work_in_them_are_played_too():
    story = Story(n1={"cpu": 1}, n2={"cpu": 1})
    story.submit("gang", bundles=[{"cpu": 1}] * 2, time=100)
    story.submit("group", reserve=True, bundles=[{"cpu": 1}] * 2, time=500)
    story.submit("inside", group="group", time=50)
    story.submit("afterwards", time=1000)
    assert starts(story, "group", "inside", "afterwards") == [100, 100, 600]


def test_a_preemptor_and_its_victim_are_expected_in_that_order():
    story = Story({"lab": {"quota": {"cpu": 1}, "preempt": True, "min_run_time": 60}}, n1={"cpu": 1})
    story.submit("low", queue="lab", time=1000)
    story.submit("high", queue="lab", priority=5, time=100)
    story.submit("later", queue="lab", time=10)
    assert starts(story, "high", "later") == [60, 1160]


def test_where_there_is_no_estimate_it_says_why():
    story = Story(n1={"cpu": 1})
    story.submit("held", held=True)
    story.submit("huge", resources={"cpu": 9})
    story.submit("dependant", after=["held"])
    story.submit("running", time=10)
    found = estimates(story, "held", "huge", "dependant", "running")
    assert {(each["expected_start"], each["place_in_line"]) for each in found} == {(None, None)}
    for each, why in zip(found, ["on hold", "even if nothing else ran", "would still wait", "no longer"], strict=True):
        assert each["estimate"].startswith("There is no estimate") and why in each["estimate"]


def test_beyond_its_budget_a_forecast_still_gives_the_place_and_a_time_before_which_not():
    story = Story(n1={"cpu": 1}).unchecked()
    story.send([{"type": "workload.submitted", "command": ["true"], "time": 60}] * 500)
    story.submit("last", time=60)
    cluster, last = copy_of_unfinished(story.cluster), story.job("last").id
    ahead = forecast(cluster, 0, [last], budget=5000)
    assert cluster.meter.work < 6000
    assert ahead["cut_at"] == max(ahead["starts"].values()) + 60
    estimate = estimate_for(ahead, last)
    assert (estimate["expected_start"], estimate["place_in_line"]) == (None, 500)
    assert "It isn't expected before" in estimate["estimate"]


def test_a_dry_run_has_the_expected_start_of_what_would_wait():
    story = Story(n1={"cpu": 1})
    story.submit("running", time=600)
    outcome = dry_run(story.cluster, [{"type": "workload.submitted", "command": ["true"]}], 5, with_waits=True)
    [wait] = outcome["waiting"].values()
    assert (wait["reason"], wait["expected_start"], wait["place_in_line"]) == ("nodes", 600, 1)


@pytest.mark.parametrize("seed", range(5))
def test_if_all_runs_as_expected_then_all_starts_as_forecast(seed):
    dice, began = random.Random(seed), {}

    def run_of(workload, index):
        began.setdefault(workload.id, virtual.now)
        return Run(workload.shape.requirements["time_s"])

    virtual = VirtualCluster(run_of=run_of)
    for node in "n1", "n2":
        virtual.join(node, {"cpu": 4})
    for _ in range(30):
        job = {"resources": {"cpu": dice.randint(1, 4)}, "time": dice.uniform(60, 900), "priority": dice.randint(0, 1)}
        virtual.publish({"type": "workload.submitted", "command": ["true"], **job})
    expected = forecast(copy_of_unfinished(virtual.cluster), virtual.now)["starts"]
    virtual.advance()
    assert expected == pytest.approx({job: time for job, time in began.items() if time})


@pytest.mark.parametrize("seed", range(30))
def test_any_state_can_be_played_to_its_end_and_the_original_is_left_alone(seed):
    asked, left_alone = history_of(seed), history_of(seed)
    for step, _ in enumerate(zip(asked.play(40), left_alone.play(40), strict=True)):
        if step % 10 == 9:
            ahead = forecast(copy := copy_of_unfinished(asked.cluster), asked.virtual.now)
            assert list(violations(copy)) == []
            assert all(start >= asked.virtual.now for start in ahead["starts"].values())
            assert ahead["cut_at"] or all(grant.shape.kind == "group" for grant in copy.grants.values())
    assert asked.virtual.events == left_alone.virtual.events


def test_a_time_to_begin_counts_and_so_does_each_kind_of_dependency():
    story = Story(n1={"cpu": 4})
    story.submit("tonight", begin=HOUR, time=100, array="0-1%1")
    story.submit("follower", after_each=["tonight"], array="0-1", time=10)
    story.submit("tidy", after_any=["follower"])
    assert starts(story, "tonight", "follower", "tidy") == [HOUR, HOUR + 100, HOUR + 210]
    assert estimates(story, "follower", index=1)[0]["expected_start"] == HOUR + 200


def test_users_take_turns_in_a_forecast_too_and_their_history_counts_for_more_than_their_limit():
    story = Story(n1={"cpu": 1})
    story.submit("flood", user="ann", array="0-99", time=HOUR)
    for _ in range(3):
        story.now += 60
        story.finish("flood")
    story.submit("mine", user="bob", time=30)
    assert starts(story, "mine", "flood") == [240, 270]


def test_a_forecast_does_not_learn_from_its_own_guesses():
    story = Story(n1={"cpu": 1})
    story.submit("short", user="ann", array="0-2", time=10)
    story.submit("long", user="ann", time=HOUR)
    story.submit("last", user="ann", after=["long"])
    assert starts(story, "last") == [30 + HOUR]


def test_work_at_its_users_limit_is_expected_when_that_users_work_ends():
    story = Story({"default": {"per_user": {"cpu": 1}}}, n1={"cpu": 4})
    story.submit("running", user="ann", time=100)
    story.submit("more", user="ann")
    assert starts(story, "more") == [100]
