"""An RQ job's labels, and what it used."""

from tests.harness import eventually


def test_a_job_is_charged_with_the_cpu_time_of_its_horse_and_has_its_labels(cluster, shop, start_bridge):
    start_bridge(cluster)
    burn = "import time\nuntil = time.process_time() + 0.3\nwhile time.process_time() < until: pass"
    for _ in range(2):
        shop.queue.enqueue("builtins.exec", burn, {}, meta={"cohortq": {"labels": {"a": "b"}, "resources": {"cpu": 2}}})
    eventually(lambda: len(cluster.events("workload.ended", labels={"a": "b"})) == 2)
    assert all(event["used"]["cpu_s"] > 0.25 for event in cluster.events("task.finished"))
