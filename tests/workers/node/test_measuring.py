"""Measuring what real processes use."""

import asyncio
import shlex
import shutil
import sys

import pytest

from cohortq import Client
from tests.harness import PATIENCE_S, eventually
from tests.workers.node.test_gpus import stub_nvml
from tests.workers.node.test_orphaned_guards import UNTIL_GO, command, end_with_no_worker

MI = 1 << 20
BURN = "import time\nwhile time.process_time() < 0.2: pass"


def python(script):
    return shlex.join([sys.executable, "-S", "-c", script])


def used_so_far(bench, process, gpu_memory_bytes=None, gpu_busy=None):
    process.measure(gpu_memory_bytes, gpu_busy)
    eventually(lambda: bench.loop.run_until_complete(asyncio.sleep(0)) or not process.use.is_asked)
    return process.use.uncharged()


def test_the_cpu_time_and_a_brief_peak_of_a_detached_process_count_when_the_job_is_killed(bench):
    detached = python(f"{BURN}\nb'x' * (60 << 20)\nopen('done', 'w')\ntime.sleep(99)")
    process = bench.start("sh", "-c", f"(setsid {detached} &); sleep 99")
    bench.await_file("done")
    process.stop(0)
    assert bench.wait().ending == "stopped"
    used = process.charge_task()
    assert 0.2 <= used["cpu_s"] < 2 and 55 * MI < used["peak_memory_bytes"] < 90 * MI
    assert process.charge_task() is None


def test_memory_is_that_of_all_processes_at_once_with_shared_pages_once_and_no_mapped_files(bench):
    (bench.folder / "data").write_bytes(bytes(120 * MI))
    holder = python(
        "import mmap, os, time; held = b'x' * (30 << 20); os.fork()\n"
        "file = open('data'); mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); mapped[::4096]\n"
        "open(f'up{os.getpid()}', 'w'); time.sleep(99)"
    )
    process = bench.start("sh", "-c", f"{holder} & {holder} & wait")
    eventually(lambda: len(list(bench.folder.glob("up*"))) == 4)
    used_so_far(bench, process)
    sampled_at = process.use.latest["seconds"]
    eventually(lambda: used_so_far(bench, process) and process.use.latest["seconds"] > sampled_at)
    process.stop(0)
    bench.wait()
    assert 60 * MI < process.charge_task()["peak_memory_bytes"] < 100 * MI


def test_the_guard_keeps_all_figures_for_the_next_worker(bench):
    process = command(bench, f"{python(BURN)}; {UNTIL_GO}")
    used_so_far(bench, process, 500, 1.0)
    used_so_far(bench, process, 200, 0.5)
    end_with_no_worker(bench, process, (bench.folder / "go").touch)
    used = bench.adopt()[0].process.charge_task()
    assert used["cpu_s"] >= 0.2 and (used["peak_gpu_memory_bytes"], used["gpu_busy"]) == (500, 0.75)


@pytest.mark.skipif(not shutil.which("cc"), reason="The stub library needs a C compiler.")
def test_show_tells_what_a_labelled_job_uses_while_it_runs_and_what_it_and_calls_used(make_cluster, tmp_path):
    cluster = make_cluster(nodes=0, env=stub_nvml(tmp_path))
    cli = cluster.cli
    cli.env.pop("CUDA_VISIBLE_DEVICES", None)
    cluster.start_node("n1")
    job = cli.submit("--label", "project=a=b", "--gpus", 2, "--", "sh", "-c", f"{python(BURN)}; exec sleep 999")

    with Client(cluster.url) as client:
        for name in ("first", "second"):
            burn = "import time\nuntil = time.process_time() + 0.3\nwhile time.process_time() < until: pass"
            client.options(name=name, labels={"project": "c"}).submit(exec, burn, {}).result(PATIENCE_S)
    first, second = cli.json("list", "--all", "--label", "project=c")
    assert first["used"]["cpu_s"] > 0.3 and 0.25 < second["used"]["cpu_s"] < 0.5

    on_gpus = {"peak_gpu_memory_bytes": 2 * MI, "gpu_busy": 0.4}.items()
    eventually(lambda: (used := cli.json("show", job)["used"]) and on_gpus <= used.items() and used["cpu_s"] > 0.15)
    cli("cancel", job)
    cluster.await_event("task.finished", workload=job)
    shown = " ".join(cli("show", job).stdout.split())
    assert "labels project=a=b" in shown and "gpu busy 40% of the time peak gpu memory 2Mi" in shown
    assert cli.json("show", cli("rerun", job).stdout.strip())["labels"] == {"project": "a=b"}
    assert [row["name"] for row in cli.json("usage", "--by", "label:project")] == ["a=b", "c"]
