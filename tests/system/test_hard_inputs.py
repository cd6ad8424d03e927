"""Inputs that are too much for one message or one commit, on a real cluster."""


def test_large_programs_and_heavy_requests_are_served_in_parts(cluster):
    array = cluster.submit("true", *["x" * 120_000] * 9, array="0-11", resources={"cpu": 0.001})
    assert cluster.outcome(array) == "succeeded"
    assert cluster.events("pass.paused")

    # A number that is written as text weighs as the largest would.
    held_gang = {"type": "workload.submitted", "command": ["true"], "replicas": "2", "held": True}
    receipts = cluster.publish(*[held_gang] * 30)
    assert len({receipt["workload"] for receipt in receipts}) == 30
