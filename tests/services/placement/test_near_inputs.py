"""A call prefers the node on which its input was made."""

import pytest

from tests.services.stories import Story

CALL = {"type": "workload.submitted", "payload": "p", "context": "c"}


@pytest.mark.parametrize(("cpus", "node"), [(1, "n2"), (3, "n1")])
def test_a_call_runs_where_the_call_that_it_needed_did_if_it_fits_there(cpus, node):
    story = Story(n1={"cpu": 4}, n2={"cpu": 2})
    story.publish(**CALL, name="maker", affinity={"node": "n2"})
    story.publish(**CALL, name="reader", after=["maker"], resources={"cpu": cpus})
    story.finish("maker")
    assert story.grant("reader").placements[0].node.name == node
