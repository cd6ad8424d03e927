"""The process that keeps a node's large results."""

import subprocess
import sys

from tests.harness import PATIENCE_S

# It waits for its other threads, as a slow exit would let them go on.
IDLE_KEEPER = """
import threading
from cohortq.workers.keeper import process

process.KEEPER_IDLE_S, process.TIDY_EVERY_S = 0, 0.01
process.keep_values("idle")
for thread in threading.enumerate():
    if thread.name == "remove_stale_copies":
        thread.join()
"""


def test_an_idle_keeper_leaves_with_its_folder_and_says_nothing(server, cli, tmp_path):
    variables = cli.env | {"COHORTQ_URL": server.url, "COHORTQ_VALUES": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", IDLE_KEEPER], env=variables, **pipes) as keeper:
        assert keeper.wait(PATIENCE_S) == 0 and keeper.stderr.read() == b""
    assert not list(tmp_path.rglob("idle"))
