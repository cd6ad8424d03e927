"""The address at which a gang's ranks meet."""

import pytest

from cohortq.events.transport.connection import connect
from cohortq.workers.access.local.listening import reachable_address
from cohortq.workers.node.network import own_address
from tests.harness import reserved_port


def test_a_node_that_reaches_redis_on_its_own_machine_has_a_loopback_address(make_server):
    server = make_server(port=(port := reserved_port()))
    assert own_address(server.link) == own_address(connect(f"redis://localhost:{port}")) == "127.0.0.1"


def test_such_a_node_gives_its_gang_an_address_that_the_other_node_reaches(make_cluster):
    if (address := reachable_address("0.0.0.0")).startswith("127."):
        pytest.skip("This machine has only a loopback address.")
    cluster = make_cluster(projector=False)
    cluster.start_node("n2", "cpu=1", "--address", address)
    script = "echo $COHORTQ_NODE $PET_MASTER_ADDR > rank$COHORTQ_RANK"
    job = cluster.submit("sh", "-c", script, chdir=str(cluster.cli.folder), bundles=[{"cpu": 2}, {"cpu": 1}])
    assert cluster.outcome(job) == "succeeded"
    assert [(cluster.cli.folder / f"rank{rank}").read_text() for rank in (0, 1)] == [
        f"n1 {address}\n",
        f"n2 {address}\n",
    ]
