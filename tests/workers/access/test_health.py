"""`status` names a worker that is alive and yet makes no progress."""

from tests.harness import eventually

# Loaded by each process. While its file exists, the leader's passes hang, or Redis seems to refuse a node's writes.
FAULTS = """
import pathlib, sys, time
import redis
from cohortq.events.transport.connection import Link
from cohortq.workers.access import health

health.STALL_AFTER_S = 1.5
exchange = Link.exchange

def faulty(link, commands, *timeout):
    if commands[-1][0] == "EVAL":
        while "scheduler" in sys.argv and pathlib.Path("wedged").exists():
            time.sleep(0.05)
        if "node" in sys.argv and pathlib.Path("refused").exists():
            raise redis.ConnectionError("Connection closed by server.")
    return exchange(link, commands, *timeout)

Link.exchange = faulty
"""


def test_status_names_a_node_whose_reports_are_stuck_and_exits_1_for_a_wedged_leader(make_cluster, tmp_path):
    def status_once(condition):
        found = eventually(lambda: condition(found := cluster.cli.json("status", check=False)) and found)
        return cluster.cli("status", check=False).returncode, " ".join(found["problems"]), found["leader"]

    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    cluster = make_cluster(env={"PYTHONPATH": str(tmp_path)})

    (tmp_path / "refused").touch()
    job = cluster.submit("true")
    code, problems, _ = status_once(lambda found: found["stalled_nodes"] == ["n1"])
    assert code == 0 and "Node n1 is alive, but its reports have made no progress" in problems

    (tmp_path / "wedged").touch()
    code, problems, leader = status_once(lambda found: found["stalled_scheduler"])
    assert code == 1 and f"The leader, {leader}, has made no progress" in problems

    (tmp_path / "refused").unlink()
    (tmp_path / "wedged").unlink()
    assert cluster.outcome(job) == "succeeded"
    assert status_once(lambda found: not (found["stalled_nodes"] or found["stalled_scheduler"]))[0] == 0
