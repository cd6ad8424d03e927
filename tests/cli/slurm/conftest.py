import os
import tempfile
from pathlib import Path

import pytest

from tests.harness import LiveCluster, Server


@pytest.fixture(scope="module")
def slurm_cluster(tmp_path_factory):
    """The cluster that `cases.py` describes. Its `cli.env` has Slurm's programs on PATH."""
    folder = tmp_path_factory.mktemp("slurm")
    with tempfile.TemporaryDirectory(prefix="cohortq-") as short:
        server = Server(Path(short))
        cluster = LiveCluster(folder, server.url, {"COHORTQ_QUEUE": "main"})
        try:
            cluster.start(2, "cpu=4,memory=8000Mi,gpu=0")
            cluster.publish({"type": "quotas.applied", "queues": {"main": {}}})
            cluster.cli("slurm", "bin")
            cluster.cli.env["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
            yield cluster
        finally:
            cluster.close()
            server.kill()
