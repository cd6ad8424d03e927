"""Whose work a node gets, if its worker isn't root or it lacks some users' accounts."""

import pytest

from cohortq.projections.views.cluster import node_record
from cohortq.services.explain.explain import explain
from tests.services.stories import Story


def with_alices_desk():
    lab = Story()
    lab.report("desk", type="node.joined", node="desk", resources={"cpu": 4}, only_for="alice")
    return lab


def test_on_a_personal_cluster_it_takes_everyones_work():
    lab = with_alices_desk()
    lab.submit("a", user="bob")
    assert lab.job("a").grants
    assert "only_for" not in node_record(lab.cluster, lab.cluster.nodes.by_name["desk"])


def test_on_a_shared_cluster_others_wait_for_another_node_and_are_told_why():
    lab = with_alices_desk().share(alice=[], bob=[])
    lab.by("bob").submit("bobs")
    lab.by("alice").submit("alices")
    waiting = lab.cluster.workloads[min(lab.cluster.workloads, key=int)]
    assert [bool(job.grants) for job in lab.cluster.workloads.values()] == [False, True]
    assert "desk is only for alice, as its worker isn't root" in str(explain(lab.cluster, waiting.id))
    assert node_record(lab.cluster, lab.cluster.nodes.by_name["desk"])["only_for"] == "alice"
    lab.report("server", type="node.joined", node="server", resources={"cpu": 4})
    assert waiting.grants


def test_work_of_another_user_that_is_pinned_to_it_fails():
    lab = with_alices_desk().share(alice=[], bob=[])
    lab.by("bob").submit("pinned", affinity={"node": "desk"})
    assert "Its node desk is only for alice" in str([lab.receipt, lab.events])
    assert not lab.cluster.workloads


@pytest.fixture
def lab():
    """Bob's sweep has a task on n1, and two on `far`, which lacks his account."""
    lab = Story(n1={"cpu": 1}, far={"cpu": 2}).share(alice=[], bob=[])
    lab.by("bob").submit("sweep", array="0-9")
    lab.report("far", type="node.accounts_missing", users=["bob"])
    return lab


def fail_to_start_on_far(lab):
    for grant in map(lab.cluster.grants.get, list(lab.cluster.nodes.by_name["far"].grants)):
        [(workload, index)] = grant.tasks
        tasks = {"grant": grant.id, "workload": workload, "indexes": [index]}
        lab.report("far", type="task.finished", exit_code=126, ending="unstartable", **tasks)


def test_a_node_that_lacks_an_account_gives_that_user_s_tasks_back_and_gets_none_until_it_has_it(lab):
    fail_to_start_on_far(lab)
    assert (lab.job("sweep").unfinished, lab.free()) == (10, {"n1": 0, "far": 2})
    assert "far can't find the Unix account of bob" in str(explain(lab.cluster, lab.job("sweep").id))
    lab.by("alice").submit("alices")
    lab.publish(type="node.cordoned", node="n1")
    assert lab.free()["far"] == 1
    lab.report("far", type="node.accounts_missing", users=[])
    assert lab.free()["far"] == 0


@pytest.mark.parametrize("needs", [{"resources": {"cpu": 2}}, {"affinity": {"node": "far"}}])
def test_work_that_no_other_node_could_hold_still_fails_there(lab, needs):
    fail_to_start_on_far(lab)
    lab.by("bob").submit("only-there", **needs)
    fail_to_start_on_far(lab)
    assert lab.outcome("only-there") == "failed"


def test_once_every_node_lacks_the_account_the_work_waits_no_longer(lab):
    fail_to_start_on_far(lab)
    lab.report("n1", type="node.accounts_missing", users=["bob"])
    fail_to_start_on_far(lab)
    assert lab.job("sweep").unfinished == 8


def test_work_that_waits_for_a_node_goes_to_fail_on_the_other_once_the_first_is_too_small(lab):
    fail_to_start_on_far(lab)
    lab.publish(type="node.capacity_changed", node="n1", resources={"cpu": 0.5})
    assert lab.free()["far"] == 0


def test_work_waits_for_a_dead_node_only_while_that_is_expected_back(lab):
    fail_to_start_on_far(lab)
    lab.publish(type="node.cordoned", node="n1")
    lab.kill("n1")
    assert lab.free() == {"far": 2}
    lab.publish(type="node.uncordoned", node="n1")
    assert lab.free() == {"far": 0}


def test_work_waits_for_a_tainted_node_only_if_it_tolerates_that(lab):
    taint = {"key": "spot", "effect": "NoSchedule"}
    fail_to_start_on_far(lab)
    lab.by("bob").submit("tolerant", tolerations=[taint], priority=1)
    lab.publish(type="node.capacity_changed", node="n1", resources={}, taints=[taint])
    assert (lab.free()["far"], lab.job("tolerant").granted) == (0, 0)
