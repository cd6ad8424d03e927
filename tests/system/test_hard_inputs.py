"""Inputs that are too much for one message or one commit, on a real cluster."""


def test_large_programs_and_heavy_requests_are_served_in_parts(cluster):
    array = cluster.submit("true", *["x" * 120_000] * 9, array="0-11", resources={"cpu": 0.001})
    assert cluster.outcome(array) == "succeeded"
    assert cluster.events("pass.paused")

    # A number that is written as text weighs as the largest would.
    held_gang = {"type": "workload.submitted", "command": ["true"], "replicas": "2", "held": True}
    receipts = cluster.publish(*[held_gang] * 30)
    assert len({receipt["workload"] for receipt in receipts}) == 30

    # Each change of quotas costs as much as there are shapes, so the last of these have to be sent again.
    cluster.publish(*({**held_gang, "replicas": 1, "time": 60 + number} for number in range(2000)))
    changes = [{"type": "quotas.applied", "queues": {"q": {"quota": {"cpu": cpus}}}} for cpus in range(1, 17)]
    assert all("changes" in receipt for receipt in cluster.publish(*changes))
    assert len(cluster.events("quotas.applied")) == 16 and cluster.events("event.rejected")
