"""Fixtures for all tests. What they return is in `harness.py` and `shared_lab.py`."""

import os
import signal
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

from cohortq.events.transport.connection import Link
from cohortq.events.transport.keys import Keys
from tests.harness import Cli, LiveCluster, Server, compile_sources, reserved_port
from tests.shared_lab import ADMINS, Lab

settings.register_profile("seeded", derandomize=True, deadline=None)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and so would every process to which a test sends Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two for each core, as many tests wait for the timeouts of real processes."""
    return 2 * (os.cpu_count() or 1)


def pytest_sessionstart():
    compile_sources()


@pytest.fixture(autouse=True, scope="session")
def _never_the_users_cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("COHORTQ_")]:
            patch.delenv(name)
        patch.setenv("COHORTQ_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("COHORTQ_SHARED", str(tmp_path_factory.mktemp("shared")))
        patch.setenv("COHORTQ_VALUES", str(tmp_path_factory.mktemp("values")))
        yield


@pytest.fixture
def fake_link():
    """An empty cluster on fakeredis."""
    import fakeredis

    return Link(fakeredis.FakeRedis(server=fakeredis.FakeServer(), protocol=2), Keys())


@pytest.fixture
def make_server():
    """Starts real servers. They aren't in `tmp_path`, which can be too long for a socket."""
    with ExitStack() as stack:

        def make(**options):
            server = Server(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cohortq-"))), **options)
            stack.callback(server.kill)
            return server

        yield make


@pytest.fixture
def server(make_server):
    return make_server()


@pytest.fixture
def link(server):
    """An empty cluster on a real server, with no workers."""
    return server.link


@pytest.fixture
def cli(tmp_path):
    """`cohortq` with no COHORTQ_URL, so it uses a local cluster of this test's own."""
    runner = Cli(tmp_path)
    yield runner
    runner.close()


@pytest.fixture
def make_cluster(tmp_path, request):
    """Starts a whole cluster on `server`, or on `url`. `env` is for its workers and commands."""

    def make(nodes=1, resources="cpu=2", *, url=None, env=None, **workers):
        cluster = LiveCluster(tmp_path, url or request.getfixturevalue("server").url, env)
        request.addfinalizer(cluster.close)
        return cluster.start(nodes, resources, **workers)

    return make


@pytest.fixture
def cluster(make_cluster):
    """A scheduler, a projector, and a node `n1` of 2 CPUs."""
    return make_cluster()


@pytest.fixture
def make_lab():
    """Makes machines with several Unix users, and no cluster. Without root, it skips the test."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Lab(**options)))


@pytest.fixture(scope="session")
def lab():
    """A machine on which `up --shared` runs, with 4 CPUs, and carol as an admin by her group.

    It serves one test after another, in each process of pytest-xdist. So leave it as you found it, or use `make_lab`.
    """
    with closing(Lab()) as lab:
        lab.up("--resources", "cpu=4", "--listen", f"127.0.0.1:{reserved_port()}")
        lab.apply(ADMINS)
        yield lab
