"""Once a wait has ended, `why` names who held the job up, and whom it preempted."""

from cohortq.projections.state.cluster import Cluster
from cohortq.services.explain.past_waits import waits_of
from cohortq.services.simulation import VirtualCluster


def submit(virtual, name, **fields):
    [receipt] = virtual.publish({"type": "workload.submitted", "command": ["true"], "name": name, **fields})
    virtual.advance(virtual.now + 10)
    return receipt["workload"]


def lab(**queue):
    virtual = VirtualCluster(keep_events=True)
    virtual.join("n1", {"cpu": 2})
    virtual.publish({"type": "quotas.applied", "queues": {"default": {"quota": {"cpu": 2}, **queue}}})
    return virtual


def who(rivals):
    return [(each["name"], each["user"]) for each in rivals]


def test_a_job_that_waited_names_all_who_held_it_up():
    virtual = lab()
    submit(virtual, "first", user="ann")
    submit(virtual, "second", user="bob")
    wide = submit(virtual, "wide", resources={"cpu": 2})
    virtual.finish("first")
    virtual.advance(virtual.now + 10)
    virtual.finish("second")
    [start] = waits_of(wide, Cluster(), virtual.events)["starts"]
    assert who(start["held_up_by"]) == [("second", "bob"), ("first", "ann")]
    assert start["let_in_by"]["type"] == "task.finished" and start["preempted"] == []


def test_a_preemptor_names_its_victims_and_is_not_let_in_by_its_own_submission():
    virtual = lab(preempt=True)
    submit(virtual, "sweep", user="ann", array="0-1")
    urgent = submit(virtual, "urgent", resources={"cpu": 2}, priority=9)
    [start] = waits_of(urgent, Cluster(), virtual.events)["starts"]
    assert who(start["preempted"]) == [("sweep", "ann")]
    assert "let_in_by" not in start


def test_a_job_that_was_cancelled_while_it_waited_names_who_held_it_up():
    virtual = lab()
    submit(virtual, "hog", user="ann", resources={"cpu": 2})
    late = submit(virtual, "late")
    virtual.publish({"type": "workload.cancelled", "workload": late})
    assert who(waits_of(late, Cluster(), virtual.events)["held_up_by"]) == [("hog", "ann")]
