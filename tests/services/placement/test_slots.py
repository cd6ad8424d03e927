"""No more is granted than the nodes can run, however little each task asks for."""

import pytest

from cohortq.services.explain.explain import explain
from tests.services.stories import Story


def with_slots(*names, tasks=3, zero_resource_tasks=2):
    story, slots = Story(), {"tasks": tasks, "zero_resource_tasks": zero_resource_tasks}
    for name in names:
        story.report(name, type="node.joined", node=name, resources={"cpu": 8}, slots=slots)
    return story


def why(story, name):
    return explain(story.cluster, story.job(name).id)["text"]


@pytest.mark.parametrize(("cpus", "running"), [(0, 4), (0.001, 6)])
def test_an_array_gets_only_the_slots_that_there_are_and_each_that_frees(cpus, running):
    story = with_slots("n1", "n2")
    story.submit("array", resources={"cpu": cpus}, array="0-9999999")
    assert story.job("array").granted == running
    assert "It needs a slot" in why(story, "array")
    story.finish("array")
    assert [event["index"] for event in story.logged("workload.admitted")] == [running]


def test_tasks_that_ask_for_nothing_take_no_slot_from_the_others():
    story = with_slots("n1")
    story.submit("nothing", resources={"cpu": 0}, array="0-99")
    story.submit("something", array="0-99")
    assert (story.job("nothing").granted, story.job("something").granted) == (2, 3)


def test_work_in_a_group_and_work_outside_it_wake_each_other_as_they_free_slots():
    story = with_slots("n1", tasks=1)
    story.submit("group", reserve=True, resources={"cpu": 4})
    story.prepare("group", "n1")
    story.submit("outside")
    story.submit("inside", group="group")
    assert "It needs a slot" in why(story, "inside")
    story.finish("outside")
    story.submit("next")
    assert (story.job("inside").granted, story.job("next").granted) == (1, 0)
    story.finish("inside")
    assert story.job("next").granted


def test_a_gang_needs_a_slot_for_each_rank():
    story = with_slots("n1", "n2")
    story.submit("too-wide", replicas=7, resources={"cpu": 0.1})
    assert "It needs 7 slots at once" in story.receipt["notices"][0]
    story.submit("gang", replicas=5, resources={"cpu": 0.1})
    assert [place.node.name for place in story.grant("gang").placements] == ["n1"] * 3 + ["n2"] * 2
    story.publish(type="workload.cancelled", workload="gang")
    assert [node.free_slots(("tasks", None)) for node in story.cluster.nodes.by_name.values()] == [3, 3]


@pytest.mark.parametrize("cpus", [0, 0.001])
def test_one_user_of_a_shared_cluster_gets_at_most_half_of_a_node_s_slots(cpus):
    story = with_slots("n1", tasks=4, zero_resource_tasks=4).share(ann=[], bob=[])
    story.by("ann").submit("flood", resources={"cpu": cpus}, array="0-999")
    story.by("bob").submit("one", resources={"cpu": cpus})
    assert (story.job("flood").granted, story.job("one").granted) == (2, 1)
    assert "It needs a slot" in why(story, "flood")
    story.finish("flood")
    assert story.job("flood").granted == 2
