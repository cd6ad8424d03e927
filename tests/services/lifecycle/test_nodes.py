"""What the scheduler makes of a node's failed GPUs, and of an address that only its own machine reaches."""

import pytest

from cohortq.events.codec import Position
from cohortq.projections import snapshot
from tests.logs import portrait
from tests.services.stories import Story


def fail(story, *devices):
    story.report("n1", type="node.gpus_failed", devices=list(devices), reason="It is lost." if devices else "")
    copy = snapshot.load(snapshot.dump(story.cluster, Position(story.cluster.seq, 0))).cluster
    assert portrait(copy) == portrait(story.cluster)


def gpus_of(story, name):
    return story.grant(name).placements[0].devices if story.job(name).granted else None


def test_a_failed_gpu_gets_no_work_until_it_is_back_and_the_others_go_on():
    story = Story(n1={"cpu": 4, "gpu": 2})
    story.submit("hung", resources={"gpu": 1})
    fail(story, 0)
    story.submit("second", resources={"gpu": 1})
    story.submit("third", resources={"gpu": 0.5})
    assert (gpus_of(story, "hung"), gpus_of(story, "second")) == ([0], [1])
    story.finish("hung", 1)
    story.publish(type="node.capacity_changed", node="n1", resources={"cpu": 8, "gpu": 2})
    assert gpus_of(story, "third") is None
    fail(story)
    assert gpus_of(story, "third") == [0]


def test_a_groups_bundle_leaves_a_failed_gpu():
    story = Story(n1={"cpu": 4, "gpu": 2})
    story.submit("group", reserve=True, bundles=[{"gpu": 1}])
    story.prepare("group", "n1")
    fail(story, 0)
    assert gpus_of(story, "group") == [1]


def test_a_gang_that_was_not_yet_started_leaves_a_failed_gpu():
    story = Story(n1={"cpu": 4, "gpu": 3})
    story.submit("gang", replicas=2, resources={"gpu": 1})
    fail(story, 0, 99)
    assert sorted(placement.devices for placement in story.grant("gang").placements) == [[1], [2]]


def test_rank_0_on_the_machine_of_redis_is_asked_for_an_address_that_the_other_ranks_reach():
    story = Story()
    story.report("head", type="node.joined", node="head", address="127.0.0.1", resources={"cpu": 2})
    story.report("far", type="node.joined", node="far", address="192.0.2.2", resources={"cpu": 1})
    story.submit("gang", bundles=[{"cpu": 2}, {"cpu": 1}])
    assert story.orders["head"][0]["peer"] == "192.0.2.2"
    story.prepare("gang", "head", port=29500, address="192.0.2.1")
    story.prepare("gang", "far")
    assert [orders[0]["gang"]["address"] for orders in story.orders.values()] == ["192.0.2.1"] * 2


@pytest.mark.parametrize("how", [{"drain": True}, {"from": "now", "for": "1h"}])
def test_draining_a_node_leaves_alone_a_gang_whose_rank_there_has_exited(how):
    story = Story(n1={"cpu": 1}, n2={"cpu": 1})
    story.submit("gang", replicas=2)
    story.prepare("gang", "n1")
    story.prepare("gang", "n2")
    story.finish("gang", rank=1)

    story.publish(type="node.cordoned", node=story.grant("gang").placements[1].node.name, **how)
    assert "error" not in story.receipt
    assert not story.grant("gang").stopped
