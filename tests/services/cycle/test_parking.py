import sys
from collections import Counter

import orjson
import pytest

from cohortq.services.cycle.wakeups import QUEUES_OFFERED_AT_ONCE
from cohortq.services.passes.current import ADMISSIONS_IN_PASS
from tests.services.stories import Story

TWO_COHORTS = {"a": {"cohort": "A", "quota": {"cpu": 1}}, "b": {"cohort": "B", "quota": {"cpu": 1}}}


@pytest.fixture(autouse=True, scope="module")
def _warm():
    """Models are built, and amounts parsed, on first use. That isn't the work that these tests count."""
    story = Story(n1={"cpu": 2})
    story.submit("job")
    story.finish("job")
    story.submit("group", reserve=True)
    story.prepare("group", "n1")
    story.publish(type="workload.cancelled", workload="group")


def work_of(action):
    """How many lines of Python an action runs."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(None)
    return lines


def two_full_cohorts(parked_in_a):
    story = Story(TWO_COHORTS, n1={"cpu": 8})
    story.submit("a-runs", queue="a")
    story.submit("b-runs", queue="b")
    story.submit("b-waits", queue="b")
    job = {"type": "workload.submitted", "queue": "a", "command": ["true"]}
    story.send([job | {"time": 60 + number} for number in range(parked_in_a)])  # Each is a shape of its own.
    return story


def test_a_completion_in_one_cohort_requeues_nothing_in_another():
    story = two_full_cohorts(parked_in_a=1000)
    story.finish("b-runs")
    [finished], [requeued] = story.logged("task.finished"), story.logged("cohort.requeued")
    assert (requeued["cohort"], requeued["queues"], requeued["cause"]) == ("B", ["b"], finished["seq"])
    assert [event["workload"] for event in story.logged("workload.admitted")] == [story.job("b-waits").id]


def test_a_completion_costs_the_same_however_much_is_parked_in_another_cohort():
    few, many = two_full_cohorts(parked_in_a=1).unchecked(), two_full_cohorts(parked_in_a=1000).unchecked()
    assert work_of(lambda: many.finish("b-runs")) == work_of(lambda: few.finish("b-runs"))


def test_one_failed_try_speaks_for_a_whole_shape():
    story = Story(TWO_COHORTS, n1={"cpu": 8})
    story.send([{"type": "workload.submitted", "queue": "a", "command": ["true"]}] * 500)
    assert len(story.logged("workload.parked")) == 1
    story.submit("later", queue="a")
    assert [event["type"] for event in story.events] == ["workload.submitted"]


def test_room_that_is_too_small_for_a_parked_job_does_not_wake_it():
    story = Story(n1={"cpu": 4})
    story.submit("one")
    story.submit("two")
    story.submit("wide", resources={"cpu": 4})
    story.finish("one")
    assert story.logged("cohort.requeued") == []
    story.finish("two")
    assert story.job("wide").granted


def test_a_cluster_with_only_parked_work_names_no_deadline():
    story = two_full_cohorts(parked_in_a=3)
    assert story.cluster.next_deadline() is None


def test_a_group_costs_the_same_work_and_bytes_however_many_are_live():
    def cost(live):
        story = Story(n1={"cpu": 10_000}).unchecked()
        story.send([{"type": "workload.submitted", "reserve": True}] * live)
        story.cluster.seq = 100_000  # So that ids are equally long.
        sent = []

        def create_and_remove():
            for action in (
                lambda: story.submit("group", reserve=True, replicas=2),
                lambda: story.prepare("group", "n1"),
                lambda: story.publish(type="workload.cancelled", workload="group"),
            ):
                action()
                sent.append((story.events, story.orders))

        return work_of(create_and_remove), len(orjson.dumps(sent))

    assert cost(live=2000) == cost(live=1)


@pytest.mark.parametrize("strategy", ["StrictFIFO", "BestEffortFIFO", "Backfill"])
@pytest.mark.parametrize("quota", [{}, {"cpu": 2}])
def test_a_completion_costs_the_same_however_many_shapes_wait_for_it(strategy, quota):
    def cost(shapes):
        story = Story({"q": {"strategy": strategy, "quota": quota}}, n1={"cpu": 2, "memory": "1Ti"}).unchecked()
        story.submit("first", queue="q")
        job = {"type": "workload.submitted", "queue": "q", "command": ["true"]}
        story.send([job | {"resources": {"cpu": 1, "memory": (1 << 20) + number}} for number in range(shapes)])
        return work_of(lambda: story.finish("first"))

    assert cost(shapes=1000) == cost(shapes=10)


def test_a_job_costs_the_same_however_many_shapes_could_never_fit():
    def cost(shapes):
        story = Story(n1={"cpu": 2}).unchecked()
        job = {"type": "workload.submitted", "command": ["true"], "resources": {"cpu": 10}}
        story.send([job | {"time": 60 + number} for number in range(shapes)])
        story.submit("first")
        return work_of(lambda: story.submit("second"))

    assert cost(shapes=1000) == cost(shapes=10)


def test_freed_room_is_offered_to_a_few_queues_and_not_to_all():
    story = Story({f"q{number}": {} for number in range(100)}, n1={"cpu": 1})
    story.submit("first", queue="q0")
    story.send([{"type": "workload.submitted", "queue": f"q{number}", "command": ["true"]} for number in range(100)])
    story.finish("first")
    assert len(story.logged("cohort.requeued")) == QUEUES_OFFERED_AT_ONCE
    assert [event["queue"] for event in story.logged("workload.admitted")] == ["q0"]


def test_a_long_pass_pauses_and_the_next_goes_on_where_it_stopped():
    story = Story(n1={"cpu": 1200})
    story.submit("array", array="0-1999")
    assert len(story.logged("pass.paused")) == 1200 // ADMISSIONS_IN_PASS
    assert [event["index"] for event in story.logged("workload.admitted")] == list(range(1200))


def test_a_pause_costs_no_queue_its_turn(monkeypatch):
    monkeypatch.setattr("cohortq.services.passes.current.ADMISSIONS_IN_PASS", 4)
    queues = {f"q{number}": {"quota": {"cpu": 10}} for number in range(6)}
    story = Story(queues, n1={"cpu": 18})
    story.send([{"type": "workload.submitted", "queue": name, "command": ["true"], "array": "0-9"} for name in queues])
    assert story.logged("pass.paused")
    assert Counter(event["queue"] for event in story.logged("workload.admitted")) == dict.fromkeys(queues, 3)


def test_as_in_kueue_a_job_that_cannot_fit_spends_its_queue_s_turn():
    member = {"cohort": "lab", "quota": {"cpu": 1}, "strategy": "BestEffortFIFO"}
    story = Story({"a": member, "b": member})
    for name, cpus in (("b-huge", 5), ("a-running", 2), ("b-older", 2), ("a-younger", 2)):
        story.submit(name, queue=name[0], external=True, resources={"cpu": cpus})
    story.finish("a-running")
    assert story.job("a-younger").granted


def test_the_work_of_passing_a_blocked_job_grows_no_faster_than_those_that_pass():
    def cost(jobs):
        story = Story(n1={"cpu": 1}).unchecked()
        story.submit("running")
        story.submit("blocked")
        return work_of(lambda: story.send([{"type": "workload.submitted", "external": True}] * jobs))

    assert cost(jobs=400) < 10.5 * cost(jobs=40)


@pytest.mark.parametrize("fair_sharing", [False, True])
def test_choosing_a_victim_is_the_same_work_however_much_runs(fair_sharing):
    def work_beside(running):
        story = Story().unchecked()
        queues = {"lender": {"cohort": "lab", "quota": {"cpu": running}, "reclaim": True}, "other": {"cohort": "lab"}}
        story.publish(type="quotas.applied", queues=queues, fair_sharing=fair_sharing)
        story.send([{"type": "workload.submitted", "queue": "other", "external": True}] * running)
        story.submit("first", queue="lender", external=True)
        work = work_of(lambda: story.submit("second", queue="lender", external=True))
        assert len(story.logged("workload.preempted")) == 1
        return work

    assert work_beside(300) == work_beside(10)


def test_a_running_job_whose_priority_was_lowered_is_the_next_victim():
    story = Story({"team": {"quota": {"cpu": 3}, "preempt": True}})
    for name in "oldest", "middle", "newest":
        story.submit(name, queue="team", external=True)
    story.submit("urgent", queue="team", external=True, priority=5)
    story.publish(type="workload.updated", workload="oldest", priority=-1)
    assert [event["workload"] for event in story.logged("workload.preempted")] == [story.job("oldest").id]


def test_work_that_only_a_deleted_queue_s_quota_ruled_out_starts_once_that_queue_has_gone():
    queues = {"cpus": {"cohort": "lab", "quota": {"cpu": 4}}, "gpus": {"cohort": "lab", "quota": {"cpu": 1, "gpu": 0}}}
    story = Story(queues, n1={"cpu": 4, "gpu": 1})
    story.submit("last", queue="gpus")
    story.submit("train", queue="cpus", resources={"gpu": 1})
    story.publish(type="quotas.deleted", kind="ClusterQueue", name="gpus")
    assert not story.job("train").granted
    story.finish("last")
    assert story.job("train").granted
