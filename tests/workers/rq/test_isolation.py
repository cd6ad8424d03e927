"""What one job can and can't leave behind for the next."""

import pytest
from rq.command import send_stop_job_command

from tests.harness import eventually, is_running


def test_no_job_inherits_the_seed_variables_directory_threads_or_connection_of_another(
    make_cluster, shop, start_bridge
):
    cluster = make_cluster(resources="cpu=1")
    start_bridge(cluster, "--preload", "shop")

    jobs = [shop.enqueue(function) for function in ("make_a_mess", "look_around") * 3]

    drawn, seen = zip(*[shop.result(job) for job in jobs][1::2], strict=True)
    assert len(set(drawn)) == 3
    assert set(seen) == {(False, str(cluster.cli.folder), 0, 1)}


@pytest.mark.parametrize("mode", ["--fork-each-job", "--reuse-process"])
def test_descendants_end_with_their_job_and_an_edited_module_is_imported_anew(make_cluster, shop, start_bridge, mode):
    cluster = make_cluster(resources="cpu=1")
    start_bridge(cluster, "--path", ".", mode)
    endings = {"returns": "return", "raises": "raise", "crashes": "crash", "times-out": "hang", "is-stopped": "hang"}

    for name, then in endings.items():
        job = shop.enqueue("leave_children", name, then, job_id=name, job_timeout=1 if name == "times-out" else 600)
        [children] = eventually(lambda name=name: shop.marks(name))
        if name == "is-stopped":
            send_stop_job_command(shop.redis, job.id)
        cluster.outcome(cluster.await_event("workload.submitted", name=name)["workload"])
        assert not any(map(is_running, map(int, children.split()))), name

    for price in 1, 22:
        (cluster.cli.folder / "prices.py").write_text(f"def price(): print({price}, end=''); return {price}")
        job = shop.queue.enqueue("prices.price")
        assert shop.result(job) == price
        cluster.outcome(cluster.await_event("workload.submitted", name=job.id)["workload"])
        assert cluster.cli("logs", job.id).stdout.strip() == str(price)


def test_a_job_has_its_bridges_umask_and_its_output_is_capped(make_cluster, shop, start_bridge):
    cluster = make_cluster(nodes=0)
    cluster.start_node("n1", "cpu=1", "--max-output", "1Mi")
    start_bridge(cluster, umask=0o027)

    job = shop.queue.enqueue("os.system", "umask; head -c 5000000 /dev/zero; echo last")

    cluster.outcome(cluster.await_event("workload.submitted", name=job.id)["workload"])
    kept = cluster.cli("logs", job.id).stdout
    assert kept.startswith("0027\n") and kept.endswith("last\n") and "were dropped here" in kept
