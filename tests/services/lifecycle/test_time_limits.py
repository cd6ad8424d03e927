"""Changing the time limit of a job that waits or runs."""

import pytest

from cohortq.projections.views.projection import Projection
from cohortq.projections.views.text import described
from cohortq.services.lifecycle.time_limits import resend_limits
from cohortq.services.passes.current import Pass
from cohortq.services.simulation import VirtualCluster
from tests.services.stories import Story

HOUR = 3600


def update(story, name, time, **more):
    story.publish(type="workload.updated", workload=name, time=time, **more)


def limit_order(story, name, time_s):
    return {"order": "limit", "grant": story.grant(name).id, "workload": story.job(name).id, "time_s": time_s}


@pytest.mark.parametrize(
    ("before", "written", "hours"), [("2h", "12h", 12), ("2h", "+2h", 4), ("2h", "-30m", 1.5), (None, 7200, 2)]
)
def test_a_new_limit_counts_from_the_start_and_is_sent_to_the_node(before, written, hours):
    story = Story(n1={"cpu": 1})
    story.submit("job", time=before)
    story.now, grant = 5, story.grant("job")
    story.report("n1", type="task.started", grant=grant.id, workload=grant.workload, indexes=[0])
    story.now = HOUR
    update(story, "job", written)
    assert story.logged("workload.updated")[0]["time_s"] == hours * HOUR and grant.ends_at == 5 + hours * HOUR
    assert story.orders == {"n1": [limit_order(story, "job", hours * HOUR)]}

    pass_ = Pass(story.cluster, story.now)
    resend_limits(pass_.because_of(1), story.cluster.nodes.by_name["n1"])
    assert pass_.orders == {"node-n1": [limit_order(story, "job", hours * HOUR)]}


def test_a_limit_that_can_not_hold_is_refused():
    story = Story({"short": {"max_time": "4h"}, "open": {}}, n1={"cpu": 2})
    story.submit("job", queue="short", time="2h", user="ann")
    story.submit("untimed", queue="open")
    story.now = HOUR
    refusals = [
        ("job", "+3h", {}, "above the 4h"),
        ("job", "1h", {}, "has run for 1h"),
        ("job", "-2h", {}, "no time"),
        ("job", -5, {}, "not a duration"),
        ("job", "++1h", {}, "not a duration"),
        ("ann/job", "3h", {"user": "bob"}, "belongs to ann"),
        ("untimed", "+1h", {}, "has no limit"),
    ]
    for name, time, more, words in refusals:
        update(story, name, time, **more)
        assert words in story.receipt["error"]
    update(story, "ann/job", "4h", user="bob", force=True)
    assert story.grant("job").ends_at == 4 * HOUR


def test_a_limit_must_be_longer_than_the_warning_before_it():
    story = Story(n1={"cpu": 1})
    story.submit("job", time="1h")
    story.job("job").program = b'{"signal": {"name": "USR1", "before_s": 300}}'
    update(story, "job", "5m")
    assert "USR1 5m before" in story.receipt["error"]


def test_every_node_of_a_gang_is_told_and_the_scheduler_itself_times_groups_and_external_work():
    story = Story(n1={"cpu": 2}, n2={"cpu": 1})
    story.submit("gang", replicas=2, strategy="STRICT_SPREAD", time="1h")
    story.prepare("gang", "n1", port=1)
    story.prepare("gang", "n2")
    update(story, "gang", "+1h")
    assert story.orders == {node: [limit_order(story, "gang", 2 * HOUR)] for node in ("n1", "n2")}
    story.submit("group", reserve=True, time="1h")
    story.prepare("group", "n1")
    story.submit("external", external=True)
    for name, hours in ("group", 3), ("external", 4):
        update(story, name, f"{hours}h")
        story.reach_deadline()
        assert (story.now, story.outcome(name)) == (hours * HOUR, "failed")


def test_in_a_lease_each_workload_keeps_its_own_limit():
    story = Story(n1={"cpu": 1})
    for name in "abc":
        story.submit(name, time="1h")
    story.finish("a", seconds=0.001)
    lease = story.grant("b")
    assert story.grant("c") is lease
    update(story, "c", "2h")
    assert story.orders == {"n1": [limit_order(story, "c", 2 * HOUR)]} and lease.ends_at == HOUR
    story.finish("b")
    story.report("n1", type="task.started", grant=lease.id, workload=story.job("c").id, indexes=[0])
    assert lease.ends_at == 2 * HOUR


def test_a_reservation_follows_the_new_limit_and_lets_in_what_now_ends_before_it():
    story = Story({"q": {"strategy": "Backfill"}}, n1={"cpu": 2})
    story.submit("running", queue="q", time="1h")
    story.submit("large", queue="q", resources={"cpu": 2})
    story.submit("small", queue="q", time="2h")
    assert not story.job("small").granted
    update(story, "running", "+1h")
    assert story.job("small").granted


def test_a_limit_that_runs_into_a_window_is_set_with_a_notice():
    story = Story(n1={"cpu": 1})
    story.publish(type="node.cordoned", node="n1", **{"from": "in 2h"})
    story.submit("job", time="1h")
    update(story, "job", "3h")
    assert "runs into the maintenance of n1" in story.receipt["notices"][1]
    story.reach_deadline()
    assert story.grant("job").stopped == "drained"


@pytest.mark.parametrize(("change", "ends_at"), [("+1h", 2 * HOUR), ("-30m", HOUR / 2)])
def test_a_node_ends_a_job_at_its_new_limit_which_its_record_has(change, ends_at):
    virtual, views = VirtualCluster(keep_events=True), Projection()
    virtual.join("n1", {"cpu": 1})
    virtual.publish({"type": "workload.submitted", "name": "job", "command": ["true"], "time": "1h"})
    virtual.advance(60)
    virtual.publish({"type": "workload.updated", "workload": "job", "time": change})
    virtual.advance()
    for event in virtual.events:
        views.apply(event)
    [record] = views.records.values()
    assert record["ended_at"] == described(record)["time_s"] == ends_at
