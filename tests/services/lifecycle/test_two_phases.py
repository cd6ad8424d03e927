import pytest

from tests.services.stories import Story


@pytest.fixture
def story():
    """A group that n1 has prepared, and n2 hasn't answered for."""
    story = Story(n1={"cpu": 4}, n2={"cpu": 4})
    story.submit("g", reserve=True, replicas=2, resources={"cpu": 3}, strategy="STRICT_SPREAD")
    assert [order["order"] for orders in story.orders.values() for order in orders] == ["prepare", "prepare"]
    story.submit("member", group="g")
    story.prepare("g", "n1")
    return story


def test_work_in_a_group_starts_with_the_commit_and_not_before(story):
    assert not story.job("member").granted
    story.prepare("g", "n2")
    assert [event["type"] for event in story.events] == ["bundle.prepared", "bundle.committed", "workload.admitted"]


def test_a_node_that_dies_between_the_phases_leaves_the_others_as_they_were(story):
    story.kill("n2")
    assert story.free() == {"n1": 4}
    assert [order["order"] for order in story.orders["n1"]] == ["return"]
    assert story.cluster.quotas.queues["default"].used == {("default", "cpu"): 0}


def test_a_refusal_returns_every_bundle(story):
    story.report("n2", type="node.cordoned", reason="it is draining")
    story.prepare("g", "n2", "refused", reason="it is draining")
    assert story.logged("bundle.returned")[0]["bundles"] == [0, 1]
    assert story.free() == {"n1": 4, "n2": 4}


def test_a_node_that_does_not_answer_is_asked_afresh_and_its_late_answer_is_dropped(story):
    first = story.grant("g")
    story.reach_deadline()
    assert story.logged("bundle.returned") and story.grant("g") is not first
    story.report("n2", type="bundle.prepared", grant=first.id, bundles=[1])
    assert story.events == []


def test_a_removed_group_s_room_is_used_only_once_its_work_has_exited(story):
    story.prepare("g", "n2")
    member = story.grant("member")
    node = member.placements[0].node.name
    story.submit("next", resources={"cpu": 4}, affinity={"node": node})
    story.publish(type="workload.cancelled", workload="g")
    assert story.grant("next").awaiting_exit
    exited = {"workload": member.workload, "indexes": [0], "exit_code": 143, "ending": "stopped"}
    story.report(node, type="task.finished", grant=member.id, **exited)
    assert [order["order"] for order in story.orders[node]] == ["start"]


def started_gang(**fields):
    story = Story(n1={"cpu": 1}, n2={"cpu": 1})
    story.submit("gang", replicas=2, **fields)
    story.prepare("gang", "n1", port=4321)
    story.prepare("gang", "n2")
    return story


def test_a_gang_s_ranks_meet_at_the_first_one_s_port():
    story = started_gang()
    gangs = [story.orders[node][0]["gang"] for node in ("n1", "n2")]
    assert [(gang["rank"], gang["size"], gang["port"]) for gang in gangs] == [(0, 2, 4321), (1, 2, 4321)]


def test_one_rank_s_failure_ends_the_rest_and_is_the_gang_s_exit_code():
    story = started_gang()
    story.finish("gang", 7, rank=1)
    assert story.orders["n1"][0]["order"] == "stop"
    story.finish("gang", 143, rank=0, ending="stopped")
    assert story.logged("workload.ended")[0]["exit_code"] == 7


def test_a_rank_that_crashes_because_its_peer_s_node_died_spends_a_restart():
    story = started_gang()
    story.finish("gang", 1, rank=0)
    story.kill("n2")
    assert story.logged("task.requeued")[0]["spends"] == "restart"


def test_a_batch_job_succeeds_with_its_first_rank_and_its_other_nodes_are_then_let_go():
    story = started_gang(batch=True)
    assert [story.orders[node][0]["gang"].get("nodes") for node in ("n1", "n2")] == [["n1", "n2"], None]
    story.finish("gang", 0, rank=0)
    assert story.orders["n2"][0]["order"] == "stop"
    story.finish("gang", 143, rank=1, ending="stopped")
    assert (story.outcome("gang"), story.free()) == ("succeeded", {"n1": 1, "n2": 1})


def test_a_batch_job_that_has_succeeded_on_its_first_rank_is_not_rerun_if_another_node_dies():
    story = started_gang(batch=True)
    story.finish("gang", 0, rank=0)
    story.kill("n2")
    assert story.outcome("gang") == "succeeded"
