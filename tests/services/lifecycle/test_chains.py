"""Calls that need earlier ones are leased with those."""

import pytest

from tests.services.stories import Story


def chained(needs, **fields):
    """A story in which task 0 has just succeeded quickly, so that task 1 was admitted."""
    story = Story(n1={"cpu": 2})
    after = {str(index): [f"[{each}]" for each in awaited] for index, awaited in needs.items()}
    event = {"payload": "p", "context": "c", "array": f"0-{max(needs)}", "after_by_index": after, **fields}
    story.publish(type="workload.submitted", name="graph", **event)
    story.finish("graph", seconds=0.001)
    return story


def chain(**fields):
    return chained({index: [index - 1] for index in range(1, 5)}, **fields)


def leases(story):
    return [order["tasks"][0]["indexes"] for order in story.orders["n1"]]


def give_back(story, indexes):
    story.report(
        "n1", type="lease.returned", grant=story.grant("graph").id, workload=story.job("graph").id, indexes=indexes
    )


def test_a_chain_is_leased_whole_and_charged_as_one_task():
    story = chain()
    assert leases(story) == [[1, 2, 3, 4]] and story.orders["n1"][0]["chained"]
    assert story.free() == {"n1": 1}
    for _ in range(4):
        story.finish("graph")
    assert story.outcome("graph") == "succeeded"


def test_a_task_brings_one_follower_and_none_that_needs_work_elsewhere():
    story = chained({1: [0], 2: [0], 3: [1], 4: [1], 5: [1, 2]})
    assert leases(story) == [[1, 3], [2]]


def test_what_comes_back_waits_for_its_dependencies_again():
    story = chain()
    give_back(story, [2, 3, 4])
    assert not story.orders
    story.finish("graph", seconds=0.001)
    assert leases(story) == [[2, 3, 4]]


@pytest.mark.parametrize("is_returned_first", [True, False])
def test_a_failure_flows_to_the_rest_of_the_lease(is_returned_first):
    story = chain()
    if is_returned_first:
        give_back(story, [2, 3, 4])
    story.finish("graph", 1)
    if not is_returned_first:
        give_back(story, [2, 3, 4])
    assert story.outcome("graph") == "failed" and not story.orders


def test_after_the_loss_of_its_node_a_chain_runs_in_order():
    story = chain()
    story.kill("n1")
    story.report("n2", type="node.joined", node="n2", resources={"cpu": 4})
    for index in range(1, 5):
        assert [each["index"] for each in story.logged("workload.admitted")] == [index]
        story.finish("graph")
    assert story.outcome("graph") == "succeeded"


def test_a_call_that_must_never_start_twice_is_not_leased():
    assert leases(chain(restarts=0)) == [[1]]


@pytest.mark.parametrize("written", ["[1]", "[2]", "[x]", "[0", "[]", "[-1]"])
def test_of_its_own_array_a_task_can_only_wait_for_earlier_ones(written):
    story = Story()
    story.submit("circle", array="0-2", after_by_index={"1": written})
    assert "it can name the tasks before it" in story.receipt["error"]
