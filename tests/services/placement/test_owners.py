"""A worker that isn't root takes only its own user's work."""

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
