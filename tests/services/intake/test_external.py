"""The reports and renewals of programs that run external work."""

import pytest

from cohortq.events.codec import Position
from cohortq.projections import snapshot
from cohortq.projections.state.cluster import Cluster
from cohortq.projections.views.projection import Projection
from cohortq.services.explain.explain import summary
from cohortq.services.replay.verify import verify
from cohortq.services.replay.whatif import overrides_in, what_if
from cohortq.services.simulation import Run
from tests.logs import new_cluster, portrait, read_back
from tests.services.stories import Story


@pytest.fixture
def story():
    return Story({"q": {"quota": {"cpu": 1}, "preempt": True, "max_time": "100s"}})


def submit(story, name, **fields):
    """Submit an external job that is admitted at once, and return its grant."""
    story.submit(name, queue="q", external=True, **fields)
    return story.logged("task.started")[0]["grant"]


def error(story, kind, name, **fields):
    story.publish(type=kind, workload=name, **fields)
    return story.receipt.get("error", "")


def test_the_late_report_of_a_preempted_attempt_is_never_booked_to_the_next(story):
    first = submit(story, "a")
    submit(story, "urgent", priority=9)
    assert not error(story, "task.finished", "urgent")
    second = story.grant("a").id

    assert "must name the `grant`" in error(story, "task.finished", "a", exit_code=143)
    assert f"doesn't hold grant {first}" in error(story, "task.finished", "a", exit_code=143, grant=first)

    assert not error(story, "task.finished", "a", grant=second)
    assert story.outcome("a") == "succeeded"


def test_a_reported_reason_is_that_of_the_job_s_end(story):
    grant = submit(story, "a")
    story.publish(type="task.finished", workload="a", grant=grant, exit_code=3, reason="The pod was evicted")
    assert story.logged("workload.ended")[0]["reason"] == "The pod was evicted."


def test_a_report_about_an_array_must_leave_no_doubt_which_attempt_it_means(story):
    first = submit(story, "a", array="0-2", retries=1)
    assert "for task 0" in error(story, "task.finished", "a", grant=first, index=1)
    assert not error(story, "task.finished", "a")
    assert "must name the `grant`" in error(story, "task.finished", "a")  # It may be the same report again.
    assert not error(story, "task.finished", "a", index=1, exit_code=1)
    assert "must name the `grant`" in error(story, "task.finished", "a", index=1)
    assert not error(story, "task.finished", "a", grant=story.grant("a").id)


def test_a_worker_that_stops_renewing_loses_its_quota_and_the_next_attempt_has_the_short_limit(story):
    first = submit(story, "a", time=10, retries=1)
    for story.now in 8, 16, 24:
        assert not error(story, "grant.renewed", "a", grant=first)
        assert story.cluster.next_deadline() == story.now + 10
    assert portrait(snapshot.load(snapshot.dump(story.cluster, Position())).cluster) == portrait(story.cluster)

    story.reach_deadline()

    assert story.logged("task.requeued")[0]["reason"] == "Its grant was not renewed in time, after 34s."
    assert story.logged("workload.admitted")[0]["attempt"] == 2
    story.now = 40
    assert f"doesn't hold grant {first}" in error(story, "grant.renewed", "a", grant=first)
    assert story.cluster.next_deadline() == 34 + 10


def test_renewing_one_task_leaves_the_others_of_its_array_to_time_out():
    story = Story({"q": {"quota": {"cpu": 2}}})
    first = submit(story, "a", array="0-1", time=10)
    story.publish(type="grant.renewed", workload="a", grant=first, time="1m")
    story.reach_deadline()
    assert list(story.job("a").grants) == [first] and story.cluster.next_deadline() == 60


def test_a_renewal_is_refused_past_max_time_with_no_limit_and_for_work_on_a_node(story):
    grant = submit(story, "a", time=60)
    story.now = 50
    assert "max_time" in error(story, "grant.renewed", "a", grant=grant)
    assert not error(story, "grant.renewed", "a", grant=grant, time=50)

    story = Story(n1={"cpu": 1})
    story.submit("untimed", external=True)
    story.submit("command", time=10)
    assert "no time limit" in error(story, "grant.renewed", "untimed", grant=story.grant("untimed").id)
    assert "not external" in error(story, "grant.renewed", "command", grant=story.grant("command").id)


def test_on_a_shared_cluster_nobody_renews_another_s_grant(story):
    grant = submit(story.share(ann=[], bob=[]).by("ann"), "a", time=10)
    assert "Only its owner or an admin" in error(story.by("bob"), "grant.renewed", "ann/a", grant=grant)
    story.by("bob").submit("b", queue="q", external=True, time=10)
    assert "doesn't hold grant" in error(story.by("bob"), "grant.renewed", "b", grant=grant)


def test_a_renewed_attempt_is_shown_verified_and_played_again_at_its_whole_length():
    virtual, views = new_cluster(run_of=lambda *_: Run(25)), Projection(Cluster())
    virtual.publish({"type": "quotas.applied", "queues": {"q": {"quota": {"cpu": 1}}}})
    external = {"type": "workload.submitted", "queue": "q", "external": True}
    virtual.publish(external | {"name": "a", "time": 10}, external | {"name": "b", "time": 30})
    virtual.publish({"type": "grant.renewed", "workload": "a", "grant": min(virtual.cluster.grants), "time": 40})
    for event in read_back(virtual.events):
        views.apply(event)
    [run] = views.workloads(summary)[0]["open_runs"].values()
    assert run["time_s"] == 40
    virtual.advance()

    events = read_back(virtual.events)
    assert verify(Cluster(), events).difference is None
    assert what_if(Cluster(), events, overrides_in([]))["what_if"]["queues"]["q"]["worst_wait_s"] == pytest.approx(25)


def test_an_array_with_a_throttle_goes_on_after_a_task_that_may_not_restart_was_preempted():
    story = Story({"default": {"quota": {"cpu": 1}, "preempt": True}})
    story.submit("sweep", external=True, array="0-1%1", restarts=0)
    story.submit("urgent", external=True, priority=1, array="0-1")
    for _ in range(2):
        story.finish("urgent")
    assert list(story.job("sweep").granted_indexes()) == [1]
