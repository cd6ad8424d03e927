"""A workload succeeds exactly if RQ records its job as finished."""

from rq import Callback, Repeat, Retry
from rq.command import send_stop_job_command

from tests.harness import eventually


def endings_of(cluster, name):
    workloads = [each["workload"] for each in cluster.events("workload.submitted") if each["name"] == name]
    ended = {each["workload"]: each for each in cluster.events("workload.ended")}
    return [ended[workload] for workload in workloads if workload in ended]


def test_rq_and_cohortq_agree_however_a_job_ends(make_cluster, shop, start_bridge):
    cluster = make_cluster(resources="cpu=1")
    start_bridge(cluster, "--exception-handler", "shop.handle_badly")
    broken, expected = Callback("shop.broken_callback"), {}

    def expect(name, status, outcomes, *call, **options):
        expected[shop.enqueue(*call, job_id=name, **options)] = status, outcomes.split()

    expected[shop.block("gate", job_id="stopped", on_stopped=broken)] = "stopped", ["failed"]
    expect("cancelled", "canceled", "cancelled", "add", 1, 1)
    expect("retries-used-up", "failed", "failed failed", "always_ask_for_retry")
    expect("asks-for-retry", "finished", "failed succeeded", "ask_for_retry", "asked")
    expect("retried", "finished", "failed succeeded", "flaky", "flaky", 1, retry=Retry(max=1))
    expect("repeated", "finished", "succeeded succeeded", "add", 1, 1, repeat=Repeat(times=1))
    expect("handler-raises", "failed", "failed", "fail")
    expect("on-success-raises", "failed", "failed", "add", 1, 1, on_success=broken)
    expect("on-failure-raises", "failed", "failed", "fail", on_failure=broken)
    expect("unserializable", "finished", "succeeded", "unpicklable")
    expect("exits", "failed", "failed", "leave", 0)
    expect("crashes-late", "finished", "succeeded", "add", 1, 1, on_success=Callback("shop.crash_once_recorded"))
    deleted = shop.enqueue("add", 1, 1, job_id="deleted")
    cluster.await_event("workload.submitted", name="deleted")
    shop.redis.delete(deleted.key)  # As when its `ttl` passes.
    shop.queue.fetch_job("cancelled").cancel()
    send_stop_job_command(shop.redis, "stopped")

    for job, (status, outcomes) in expected.items():
        eventually(lambda job=job, outcomes=outcomes: len(endings_of(cluster, job.id)) == len(outcomes))
        assert (shop.ended(job), [each["outcome"] for each in endings_of(cluster, job.id)]) == (status, outcomes), (
            job.id
        )
    assert endings_of(cluster, "deleted")[0]["outcome"] == "cancelled"
    assert "no retries left" in endings_of(cluster, "retries-used-up")[1]["reason"]
    assert "stop command" in endings_of(cluster, "stopped")[0]["reason"]
    assert "out of stock" not in str(cluster.events())
