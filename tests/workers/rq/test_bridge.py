import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from rq import Worker
from rq.command import send_shutdown_command, send_stop_job_command
from rq.serializers import JSONSerializer

from cohortq.workers.rq.tickets import Ticket, Tickets
from cohortq.workers.rq.upkeep import record_endings
from tests.harness import PATIENCE_S, eventually, is_running
from tests.workers.rq.conftest import HERE, Shop

QUICK_TO_LOSE = {"COHORTQ_NODE_TIMEOUT": "3s"}


def workload_of(cluster, job):
    return cluster.await_event("workload.submitted", name=job.id)


def test_a_job_gains_a_queue_resources_and_a_why(make_cluster, shop, start_bridge):
    cluster = make_cluster(resources="cpu=2,gpu=1")
    cluster.publish({"type": "quotas.applied", "queues": {"mail": {"quota": {"cpu": 1}}, "ml": {"quota": {"gpu": 1}}}})
    assert "Give --queue one of: mail, ml" in cluster.cli.refusal("worker", "rq", "default")
    start_bridge(cluster, "mail", "default", "--queue", "default=ml", "--serializer", "json", env={"FLAVOUR": "mint"})
    shop.queue, training = (shop.named(name, serializer=JSONSerializer) for name in ("mail", "default"))

    shop.block("first")
    second = shop.enqueue("add", "s3cret", "")
    trained = training.enqueue("shop.surroundings", meta={"cohortq": {"resources": {"gpus": 1}, "priority": 7}})

    environment, _ = shop.result(trained)
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["FLAVOUR"]) == ("0", "mint")
    submitted = workload_of(cluster, trained)
    assert (submitted["queue"], submitted["priority"], submitted["bundles"]) == ("ml", 7, [{"cpu": 1000, "gpu": 1000}])
    assert cluster.cli("logs", trained.id).stdout == "wrapping\n"
    assert cluster.cli.json("why", second.id)["reason"] == "quota"
    assert "s3cret" not in str(cluster.events())


def test_what_goes_wrong_with_one_job_harms_no_other(make_cluster, shop, start_bridge):
    cluster = make_cluster(resources="cpu=1,memory=1Gi")
    start_bridge(cluster, "--reuse-process")
    failures = {
        "no field 'resource'. Did you mean 'resources'?": shop.enqueue("add", 1, 1, meta={"cohortq": {"resource": {}}}),
        "no queue named 'nowhere'": shop.enqueue("add", 1, 1, meta={"cohortq": {"queue": "nowhere"}}),
        "time limit": shop.enqueue("wait_for", "ever", meta={"cohortq": {"time": 0.5}}),
        "terminated unexpectedly": shop.enqueue("crash"),
        "WorkHorseKilled": shop.enqueue("leave", 0),
    }
    leaks = [shop.enqueue("leak", 80) for _ in range(3)]
    hog = shop.enqueue("hog_the_interpreter")
    eventually(lambda: shop.marks("hog"))
    send_stop_job_command(shop.redis, hog.id)

    assert shop.ended(hog) == "stopped"
    assert [shop.result(job) for job in leaks] == [1, 1, 1]
    for reason, job in failures.items():
        assert shop.ended(job) == "failed"
        [result] = job.results()
        assert reason in result.exc_string
    assert cluster.outcome(workload_of(cluster, failures["terminated unexpectedly"])["workload"]) == "failed"
    assert len({shop.result(shop.enqueue("surroundings"))[1] for _ in range(3)}) == 1, "A sound process stays warm."
    eventually(lambda: not shop.redis.keys("cohortq:*:rq:*"))


def test_two_bridges_that_see_the_same_failures_record_each_once(link, shop):
    jobs, tickets = [shop.enqueue("add", 1, 1) for _ in range(40)], Tickets(link)
    issued = [Ticket(job.id, "default", job.id, job.to_dict()["enqueued_at"], 0, {}, None) for job in jobs]
    endings = [(ticket, "failed", "Its node is dead.") for ticket in tickets.issue(shop.queue, issued)]
    bridges = [Worker([shop.queue], connection=shop.redis) for _ in range(2)]

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda worker: record_endings(worker, tickets, endings), bridges))

    assert {len(job.results()) for job in jobs} == {1}
    assert shop.queue.job_ids == []
    assert not shop.redis.keys("cohortq:*:rq:*")


def test_cancelling_works_from_either_side(make_cluster, shop, start_bridge):
    cluster = make_cluster(resources="cpu=1")
    start_bridge(cluster)
    running, (by_rq, removed, by_us) = shop.block("gate"), (shop.enqueue("mark", "ran") for _ in range(3))
    workload_of(cluster, by_us)

    by_rq.cancel()
    shop.queue.remove(removed)
    assert {cluster.outcome(workload_of(cluster, job)["workload"]) for job in (by_rq, removed)} == {"cancelled"}
    cluster.cli("cancel", by_us.id, running.id)

    assert (shop.ended(by_us), shop.ended(running)) == ("canceled", "stopped")
    eventually(lambda: not is_running(int(shop.marks("gate")[0])))
    assert removed.get_status() == "queued", "As under RQ, it can be enqueued again."
    assert shop.marks("ran") == shop.queue.job_ids == shop.queue.started_job_registry.get_job_ids() == []


def test_a_job_enqueued_again_while_it_runs_runs_again(make_cluster, shop, start_bridge):
    cluster = make_cluster(resources="cpu=1")
    start_bridge(cluster)
    shop.block("gate", job_id="sync")
    shop.enqueue("wait_for", "gate", job_id="sync")
    eventually(lambda: len(cluster.events("workload.submitted")) == 2)

    shop.open("gate")

    eventually(lambda: len(shop.marks("gate")) == 2)


def test_rq_shuts_a_bridge_down_and_its_own_worker_runs_what_waits(make_cluster, shop, start_bridge, start_rq_worker):
    cluster = make_cluster(nodes=0)
    stopped = start_bridge(cluster)
    [worker] = Worker.all(shop.redis)
    start_bridge(cluster)
    jobs = [shop.enqueue("mark", "ran", number) for number in range(1, 6)]
    jobs.insert(0, shop.enqueue("mark", "ran", 0, at_front=True))
    workloads = [workload_of(cluster, job)["workload"] for job in jobs]

    send_shutdown_command(shop.redis, worker.name)
    start_rq_worker(cluster.url)

    assert stopped.wait(PATIENCE_S) == 0
    assert worker not in Worker.all(shop.redis)
    assert [shop.result(job) for job in jobs] == [1, 2, 3, 4, 5, 6]
    assert set(map(cluster.outcome, workloads)) == {"cancelled"}, "The other bridge has cancelled them all."
    assert {job.get_status() for job in jobs} == {"finished"}


def test_a_job_whose_node_is_killed_waits_again_and_has_one_outcome(make_cluster, shop, start_bridge):
    cluster = make_cluster(env=QUICK_TO_LOSE)
    start_bridge(cluster)
    job = shop.block("gate")

    cluster.nodes["n1"].kill()

    eventually(lambda: job.get_status() == "queued")
    assert shop.queue.job_ids == [job.id]
    assert shop.queue.started_job_registry.get_job_ids() == []
    shop.open("gate")
    cluster.start_node("n2")
    assert shop.result(job) == "gate"
    assert len(job.results()) == 1


def test_a_job_that_ends_while_redis_is_away_is_recorded_once(server, cluster, shop, start_bridge):
    start_bridge(cluster)
    job = shop.queue.enqueue("os.system", f"touch began; while test -S {server.socket}; do sleep 0.05; done; rm began")
    eventually((cluster.cli.folder / "began").exists)

    server.kill()
    server.socket.unlink()
    eventually(lambda: not (cluster.cli.folder / "began").exists())
    server.start()

    assert shop.result(job) == 0
    assert len(job.results()) == 1
    assert shop.result(shop.enqueue("add", 1, 2)) == 3


@pytest.mark.timeout(300)
def test_killing_bridges_and_nodes_at_any_moment_loses_no_job_and_gives_each_one_outcome(
    make_cluster, shop, start_bridge
):
    cluster, jobs = make_cluster(env=QUICK_TO_LOSE), []
    bridge, node = start_bridge(cluster), cluster.nodes["n1"]
    for number in range(2, 6):
        moment = random.randrange(1, 60)
        for place in range(60):
            jobs.append(shop.enqueue("add", len(jobs), 0))
            if place == moment:
                bridge.kill()
        bridge = start_bridge(cluster)
        if number < 4:
            shop.ended(jobs[-moment])
            node.kill()
            node = cluster.start_node(f"n{number}")

    assert [shop.result(job) for job in jobs] == list(range(len(jobs)))
    assert {len(job.results()) for job in jobs} == {1}
    eventually(lambda: not shop.redis.keys("cohortq:*:rq:*"))
    assert len(shop.queue) == shop.queue.started_job_registry.count == shop.queue.failed_job_registry.count == 0


def test_jobs_run_changed_code_and_the_password_is_in_no_environment_or_command_line(make_server, make_cluster):
    url = make_server(requirepass="hunter2").link.url
    cluster, shop = make_cluster(url=url, resources="cpu=1"), Shop(url)
    module = cluster.cli.folder / "prices.py"
    module.write_text("def price(): return 1")
    cluster.cli.start("worker", "rq", "-P", HERE, "-P", ".", "--preload", "prices", "--fork-each-job")

    (environment, first), (_, second) = (shop.result(shop.enqueue("surroundings")) for _ in range(2))
    running = shop.block("gate")

    assert first != second
    slot = psutil.Process(int(shop.marks("gate")[0])).parent().parent()
    assert "hunter2" not in str([environment, slot.environ(), slot.cmdline()])
    assert [each.get_current_job_id() for each in Worker.all(shop.redis) if each.get_state() == "busy"] == [running.id]
    shop.open("gate")
    module.write_text("def price(): return 2")
    assert shop.result(shop.queue.enqueue("prices.price")) == 2


def test_a_job_is_listed_by_its_function_without_its_arguments(cluster, shop, start_bridge):
    start_bridge(cluster)
    job, described = shop.enqueue("add", "s3cret", ""), shop.enqueue("add", 1, 2, description="For Ann (s3cret)")

    assert [workload_of(cluster, each)["program"].get("function") for each in (job, described)] == ["shop.add", None]
    assert f"{job.id} (shop.add)" in cluster.cli("list", "--all").stdout
    assert "s3cret" not in cluster.cli("events", "--json").stdout
