import sys
import tempfile

import cloudpickle
import pytest

from cohortq import Client
from tests.harness import LiveCluster, Server


@pytest.fixture(autouse=True)
def _tests_travel_by_value(request):
    """As a script's functions do. A node couldn't import a test's module by its name."""
    module = sys.modules[request.module.__name__]
    cloudpickle.register_pickle_by_value(module)
    yield
    cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """Nodes n1 and n2, of 2 CPUs and a GPU each, for the tests that break nothing."""
    with tempfile.TemporaryDirectory(prefix="cohortq-") as folder:
        server = Server(folder)
        cluster = LiveCluster(tmp_path_factory.mktemp("python"), server.url)
        try:
            yield cluster.start(2, "cpu=2,gpu=1")
        finally:
            cluster.close()
            server.kill()


@pytest.fixture
def connect(request):
    """Makes clients of the shared cluster, or of another."""

    def make(cluster=None):
        client = Client((cluster or request.getfixturevalue("shared_cluster")).url)
        request.addfinalizer(client._session.close)
        return client

    return make


@pytest.fixture
def client(connect):
    return connect()
