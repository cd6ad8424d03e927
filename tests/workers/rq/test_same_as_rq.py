"""One application, with every feature of RQ that users rely on, under `rq worker` and under cohortq."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from click.testing import CliRunner
from rq import Callback, Repeat, Retry, Worker
from rq.cli import main as rq_cli
from rq.command import send_stop_job_command
from rq.job import Dependency
from rq.suspension import resume, suspend

from tests.harness import eventually
from tests.workers.rq.conftest import Shop

FLAGS = ["--with-scheduler", "--job-class", "shop.Order", "--exception-handler", "shop.handle", "default", "low"]
REGISTRIES = ("started", "finished", "failed", "deferred", "scheduled", "canceled")
CALLBACKS = {name: Callback(f"shop.{name}") for name in ("on_success", "on_failure", "on_stopped")}
ONE_COMMAND_AT_A_TIME = threading.Lock()  # The runner replaces `sys.stdout`.


def play(url):
    """Returns all that the application can see afterwards, and what `rq info` said at each step."""
    shop, jobs, steps = Shop(url), {}, {}

    def rq(*words):
        with ONE_COMMAND_AT_A_TIME:
            return CliRunner().invoke(rq_cli, [*words, "--url", url], catch_exceptions=False).stdout

    def look(step):
        positions = {name: job.get_position() for name, job in jobs.items()}
        steps[step] = rq("info", "--raw", "--only-queues", "default", "low"), len(shop.queue), positions

    def enqueue(name, *call, **options):
        jobs[name] = shop.enqueue(*call, job_id=name, **options)

    # While the only slot is taken, the order of what waits is settled.
    jobs["stopped"] = shop.block("never", job_id="stopped", retry=Retry(max=3), **CALLBACKS)
    look("one runs")
    for _ in range(3):
        shop.enqueue("mark", "order", "emptied")
    look("three wait")
    steps["rq empty"] = rq("empty", "default")
    look("emptied")
    low = shop.named("low").enqueue("shop.mark", "order", "low")
    for name in ("a", "b"):
        enqueue(name, "mark", "order", name)
    for name in ("front", "very front"):
        enqueue(name.replace(" ", "-"), "mark", "order", name, at_front=True)
    enqueue("cancelled", "mark", "order", "cancelled")
    enqueue("deleted", "mark", "order", "deleted")
    enqueue("removed", "mark", "order", "removed")
    expired = shop.enqueue("mark", "order", "expired", ttl=1)
    eventually(lambda: not shop.redis.exists(expired.key))
    shop.queue.fetch_job(expired.id)  # This takes it out of the list, as the bridge does by itself.
    look("many wait")
    jobs["cancelled"].cancel()
    jobs.pop("deleted").delete()
    shop.queue.remove(jobs.pop("removed"))
    look("some have gone")
    send_stop_job_command(shop.redis, "stopped")
    eventually(lambda: "low" in shop.marks("order"))
    shop.ended(low)
    look("all have run")

    enqueue("sum", "add", 1, 2, **CALLBACKS)
    enqueue("async", "add_later", 3, 4, result_ttl=-1)
    enqueue("raises", "fail", failure_ttl=600, **CALLBACKS)
    enqueue("missing", "no_such_function")
    enqueue("unpicklable", "unpicklable")
    enqueue("retried", "flaky", "retried", 2, retry=Retry(max=2))
    enqueue("retried-later", "flaky", "retried-later", 1, retry=Retry(max=1, interval=1))
    enqueue("out-of-retries", "flaky", "out-of-retries", 5, retry=Retry(max=1))
    enqueue("asks-for-retry", "ask_for_retry", "asks-for-retry")
    enqueue("asks-too-often", "always_ask_for_retry")
    enqueue("changes-itself", "keep_result_for_ever")
    enqueue("plain", "add", [1], [None], description="Two lists", result_ttl=900)
    enqueue("dependant", "sum_of_dependencies", depends_on=["sum", "async"])
    enqueue("tolerant", "add", 0, 1, depends_on=Dependency(["raises"], allow_failure=True))
    enqueue("too-slow", "wait_for", "too-slow", job_timeout=1)
    enqueue("crashes", "crash")
    enqueue("meta", "use_meta", meta={"progress": 41})
    enqueue("class", "job_class")
    enqueue("repeated", "mark", "repeated", repeat=Repeat(times=2))
    enqueue("requeued", "flaky", "requeued", 1)
    jobs["in"] = shop.queue.enqueue_in(timedelta(seconds=1), "shop.add", 5, 6, job_id="in")
    jobs["at"] = shop.queue.enqueue_at(datetime.now(UTC), "shop.add", 7, 8, job_id="at")
    forgotten = shop.enqueue("mark", "forgotten", result_ttl=0)
    for job in jobs.values():
        shop.ended(job)
    shop.ended(jobs["requeued"].requeue())
    eventually(lambda: not shop.redis.exists(forgotten.key))
    enqueue("left-deferred", "add", 0, 0, depends_on="raises")
    look("all have ended")

    suspend(shop.redis)
    shop.enqueue("add", 0, 0, result_ttl=0)  # `rq worker` notices a suspension only between jobs.
    eventually(lambda: "suspended" in [worker.get_state() for worker in Worker.all(shop.redis)])
    enqueue("suspended", "add", 9, 9)
    assert "suspended" in shop.queue.job_ids
    resume(shop.redis)
    shop.ended(jobs["suspended"])
    look("resumed")

    return {
        "steps": steps,
        "jobs": {name: account_of(job) for name, job in jobs.items()},
        "registries": {name: sorted(getattr(shop.queue, f"{name}_job_registry").get_job_ids()) for name in REGISTRIES},
        "marks": {name: shop.marks(name) for name in ("order", "repeated", "forgotten", *CALLBACKS)},
        "handled": sorted(shop.marks("handled")),
    }


def account_of(job):
    job.refresh()
    results = [
        (each.type.name, each.return_value, (each.exc_string or "").strip().split("\n")[-1]) for each in job.results()
    ]
    results = [(kind, vars(value) if isinstance(value, Retry) else value, error) for kind, value, error in results]
    return job.get_status().value, results, job.meta, job.retries_left, job.description, job.connection.ttl(job.key) > 0


def test_an_application_sees_the_same_under_rq_worker_and_under_cohortq(
    make_server, make_cluster, start_bridge, start_rq_worker
):
    plain = make_server()
    start_rq_worker(plain.url, *FLAGS)
    cluster = make_cluster(resources="cpu=1")
    start_bridge(cluster, *FLAGS)

    with ThreadPoolExecutor(2) as threads:
        under_rq, under_cohortq = threads.map(play, [plain.url, cluster.url])

    assert under_cohortq == under_rq
    assert under_rq["marks"]["order"] == ["very front", "front", "a", "b", "low"]
    assert "queue default 7, 1 executing" in under_rq["steps"]["many wait"][0]
