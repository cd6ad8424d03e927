"""Maintenance windows, and work that is pinned to a node which is out of service."""

import pytest

from cohortq.events import limits
from cohortq.events.codec import Position, decode, encode
from cohortq.projections.fold import apply
from cohortq.projections.state.cluster import Cluster
from cohortq.projections.views.cluster import node_record
from cohortq.services.explain.explain import explain, summary
from cohortq.services.replay.verify import verify
from tests.services.histories import HistoryWithMaintenance
from tests.services.stories import Story

HOUR = 3600


def plan(story, starts=None, lasts=None, node="n1"):
    story.publish(type="node.cordoned", node=node, reason="new driver", **{"from": starts, "for": lasts})


def windows(story, node="n1"):
    return [window[:2] for window in story.cluster.nodes.by_name[node].windows]


def runs(story, name):
    return bool(story.job(name).granted)


def why(story, name):
    return explain(story.cluster, story.job(name).id)


def start(story, name):
    grant = story.grant(name)
    story.report(
        grant.placements[0].node.name, type="task.started", grant=grant.id, workload=grant.workload, indexes=[0]
    )


@pytest.mark.parametrize(
    ("hours_ahead", "fields", "starts"),
    [
        (2, {"time": "2h"}, True),
        (2, {"time": "121m"}, False),
        (2, {"time": "2h", "restarts": 0}, True),
        (24, {}, True),
        (23.9, {}, False),
        (1000, {"restarts": 0}, False),
        (2, {"time": "3h", "replicas": 2}, False),
        (2, {"reserve": True}, False),
        (2, {"external": True, "restarts": 0}, True),
    ],
)
def test_before_a_window_only_work_that_suits_it_starts_and_the_rest_starts_at_its_end(hours_ahead, fields, starts):
    story = Story(n1={"cpu": 2})
    plan(story, f"in {hours_ahead}h", "1h")
    story.submit("job", **fields)
    assert runs(story, "job") == starts
    if not starts:
        [obstacle] = why(story, "job")["obstacles"]
        assert "maintenance of n1" in obstacle["text"] and "never" not in obstacle
        assert "maintenance of n1" in summary(story.cluster, story.job("job").shape)
        story.reach_deadline()
        assert not runs(story, "job") and "end of the maintenance of n1" in why(story, "job")["text"]
        story.reach_deadline()
        assert runs(story, "job") and story.now == (hours_ahead + 1) * HOUR


def test_work_that_would_not_end_in_time_goes_to_another_node():
    story = Story(n1={"cpu": 1}, n2={"cpu": 1})
    plan(story, "in 1h", "1h")
    story.submit("long", time="2h")
    story.submit("longer", time="3h")
    assert story.grant("long").placements[0].node.name == "n2"
    assert "maintenance of n1" in why(story, "longer")["text"]
    story.publish(type="workload.updated", workload="longer", time="30m")
    assert runs(story, "longer")


def test_a_window_drains_its_node_but_spares_what_may_not_restart_and_what_its_limit_is_ending():
    story = Story(n1={"cpu": 3})
    story.submit("moved")
    story.submit("once", restarts=0)
    plan(story, "in 1h", "1h")
    assert "moved" in story.receipt["notices"][1] and "once" in story.receipt["notices"][2]
    story.submit("punctual", time="1h")
    story.now = 0.1
    start(story, "punctual")

    story.reach_deadline()

    assert [order["grant"] for order in story.orders["n1"]] == [story.grant("moved").id]
    record = node_record(story.cluster, story.cluster.nodes.by_name["n1"])
    assert (record["state"], record["reason"]) == ("cordoned", "new driver")
    assert record["maintenance"] == [{"starts_at": HOUR, "ends_at": 2 * HOUR, "reason": "new driver", "begun": True}]


def test_work_in_a_group_starts_only_if_it_or_its_group_ends_in_time():
    story = Story(n1={"cpu": 2})
    story.submit("group", reserve=True, resources={"cpu": 2})
    story.prepare("group", "n1")
    plan(story, "in 2h", "1h")
    story.submit("long", group="group", time="3h")
    story.submit("short", group="group", time="1h")
    assert runs(story, "short") and "maintenance of n1" in why(story, "long")["text"]
    story.publish(type="workload.updated", workload="group", time="90m")
    assert runs(story, "long")


def backfill_story(running_time):
    story = Story({"q": {"strategy": "Backfill"}}, n1={"cpu": 2})
    story.submit("running", queue="q", time=running_time)
    plan(story, "in 10h", "1h")
    story.submit("large", queue="q", time="6h", resources={"cpu": 2})
    return story


def test_a_reservation_holds_a_node_only_if_its_start_is_in_time_for_the_window():
    for running_time, passes in ("4h", False), ("5h", True):
        story = backfill_story(running_time)
        story.submit("small", queue="q", time="8h")
        assert runs(story, "small") == passes


def test_a_reservation_ends_when_the_job_in_its_way_is_expected_to_run_too_long_for_the_window():
    story = backfill_story(None)
    story.now = HOUR
    story.submit("small", queue="q", time="5h")
    while not runs(story, "small"):
        story.reach_deadline()
    assert 2 * HOUR < story.now < 3 * HOUR


def test_windows_that_overlap_are_one_and_bad_ones_are_refused():
    story = Story(n1={"cpu": 1})
    story.now = 100
    for starts, lasts in (5000, 100), (1000, 500), (1400, 200), ("@9000", None), (9500, 10):
        plan(story, starts, lasts)
    assert windows(story) == [(1000, 1600), (5000, 5100), (9000, float("inf"))]
    for starts, lasts in (10, 90), ("1800", 5), ("in 2", 5), ("soon", 5), (True, 5), (1e18, 5), ("now", 0), (-5, None):
        plan(story, starts, lasts)
        assert "error" in story.receipt, starts
    for number in range(limits.WINDOWS_OF_NODE):
        plan(story, 2000 + 2 * number, 1)
    assert "limit" in story.receipt["error"] and len(windows(story)) == limits.WINDOWS_OF_NODE


def test_uncordon_ends_the_present_window_and_only_then_cancels_the_planned():
    story = Story(n1={"cpu": 1})
    plan(story, lasts="1h")
    plan(story, "in 2h")
    story.submit("short", time="1h")
    story.publish(type="node.uncordoned", node="n1")
    assert "ends its maintenance" in story.receipt["notices"][0] and "still planned" in story.receipt["notices"][1]
    story.finish("short")
    story.submit("long")
    story.publish(type="node.uncordoned", node="n1")
    assert "cancelled" in story.receipt["notices"][0]
    assert runs(story, "long") and story.cluster.next_deadline() is None


def test_a_scheduler_that_was_down_catches_up_and_drains_nothing_for_a_window_that_is_over():
    story = Story(n1={"cpu": 1})
    story.submit("job")
    for starts in 100, 200, 300:
        plan(story, starts, 50)
    story.now = 260
    story.fact(type="deadline.reached")
    assert len(story.logged("node.maintenance_ended")) == 2 and not story.orders
    story.now = 320
    story.fact(type="deadline.reached")
    assert story.grant("job").stopped == "drained" and story.cluster.next_deadline() == 350


def test_a_window_outlasts_a_reboot_and_pinned_work_waits_even_if_the_node_is_late():
    story = Story(n1={"cpu": 1})
    plan(story, lasts="1h")
    story.submit("pinned", affinity={"node": "n1"})
    story.kill("n1")
    story.report("rebooted", type="node.joined", node="n1", resources={"cpu": 1})
    assert not runs(story, "pinned") and windows(story) == [(0, HOUR)]
    story.kill("n1")
    story.reach_deadline()
    assert "waits for its node n1, which is down" in why(story, "pinned")["text"]
    story.report("again", type="node.joined", node="n1", resources={"cpu": 1})
    assert runs(story, "pinned")


def test_pinned_work_and_its_dependants_wait_through_a_drain_and_two_clean_stops():
    story = Story(n1={"cpu": 1}, n2={"cpu": 1})
    story.submit("running", affinity={"node": "n1"})
    story.submit("waiting", affinity={"node": "n1"})
    story.submit("dependant", after="waiting")
    story.publish(type="node.cordoned", node="n1", drain=True)
    story.finish("running", 143, ending="stopped")
    story.report("n1", type="node.left")
    story.report("second", type="node.joined", node="n1", resources={"cpu": 1})
    story.report("second", type="node.left")
    story.publish(type="node.uncordoned", node="n1")

    assert not story.cluster.ended and why(story, "waiting")["text"].startswith(
        "It waits for its node n1, which is down"
    )
    story.submit("spills", affinity={"node": "n1", "spill_on_failure": True})
    assert runs(story, "spills")
    story.report("third", type="node.joined", node="n1", resources={"cpu": 1})
    assert runs(story, "running")
    story.kill("n1")
    assert [story.outcome(name) for name in ("running", "waiting", "dependant")] == ["failed"] * 3


@pytest.mark.parametrize("seed", range(25))
def test_no_window_drains_a_limited_job_that_started_while_it_was_known(seed):
    history = HistoryWithMaintenance(seed)
    list(history.play(100))
    events = list(decode(encode(history.virtual.events, Position())[0], Position()))
    cluster, knew, draining = Cluster(), set(), None
    for event in events:
        if "cause" not in event or event["type"] == "node.maintenance_began":
            draining = cluster.nodes.by_name[event["node"]] if event["type"] == "node.maintenance_began" else None
        if event["type"] == "grant.stopped" and event["reason"] == "drained" and draining:
            assert (event["grant"], draining.name, draining.windows[0].starts_at) not in knew
        apply(cluster, event)
        if event["type"] == "workload.admitted":
            grant = cluster.grants[event["seq"]]
            for node in (each.node for each in grant.placements if each.node.windows and each.in_bundle is None):
                assert event["time"] + grant.shape.lead_s <= node.windows[0].starts_at
                if grant.ends_at:
                    knew.add((grant.id, node.name, node.windows[0].starts_at))
        elif event["type"] == "workload.updated" and "time_s" in event:
            knew = {each for each in knew if each[0] not in (cluster.workloads[event["workload"]].grants or ())}
    assert verify(Cluster(), events).difference is None


def test_pinned_work_is_told_that_its_nodes_worker_has_stopped_and_not_that_it_is_still_draining():
    story = Story(n1={"cpu": 1})
    story.report("n1", type="node.cordoned", reason="Its worker is draining.")
    story.submit("pinned", affinity={"node": "n1"})
    story.report("n1", type="node.left")
    assert why(story, "pinned")["text"] == "It waits for its node n1, which is down (Its worker has stopped)."
