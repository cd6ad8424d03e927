"""Run jobs on real processes while those are killed, paused and cut off, and check what came of it. Linux only."""

import argparse
import ctypes
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import redis

from cohortq import Client
from cohortq.events.transport.streams import log_head
from cohortq.workers.access.health import load_of
from cohortq.workers.access.views import Views
from tests.chaos.checks import CHECKS, Evidence
from tests.chaos.faults import Faults
from tests.chaos.work import NODE_TIMEOUT_S, NODES, Producer
from tests.harness import PATIENCE_S, LiveCluster, Server, eventually, is_running

BETWEEN_FAULTS_S = 0.3  # At least.
RECOVERY_S = 4  # The longest that a fault is held back for the cluster to work again.
PR_SET_CHILD_SUBREAPER = 36
COUNTED = "term.started", "node.lost", "workload.preempted", "task.requeued", "lease.extended", "bundle.committed"
COUNTED += "node.unreachable", "grant.awaited", "grant.reinstated"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 20))
    options, folder, began = parser.parse_args(), Path(tempfile.mkdtemp(prefix="cohortq-chaos-")), time.monotonic()
    print(f"Seed {options.seed}, in {folder}", flush=True)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Whatever is orphaned stays our descendant.
    failed = False
    try:
        for name, problems in run(options, folder):
            print("FAILED" if problems else "ok    ", name, *(f"\n    {each}" for each in problems[:5]), flush=True)
            failed |= bool(problems)
    finally:
        for process in descendants():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    print(f"{'Failed' if failed else 'Passed'} in {time.monotonic() - began:.0f} s, with seed {options.seed}.")
    if not failed:
        shutil.rmtree(folder)
    return failed


def run(options, folder):
    """Yields each check's name, and what it found wrong."""
    server = Server(folder / "redis")
    # A short log in Redis, so that faults also hit snapshots, archiving and trimming.
    settings = {"COHORTQ_NODE_TIMEOUT": str(NODE_TIMEOUT_S), "COHORTQ_LOG_EVENTS": str(options.jobs // 2)}
    cluster = LiveCluster(folder, server.url, settings | {"CUDA_VISIBLE_DEVICES": ""})
    os.environ["COHORTQ_HOME"] = str(cluster.cli.home)
    faults = Faults(server, cluster.cli, (folder / "workers.log").open("a"), options.seed)
    faults.mend_for(0.05)
    eventually(lambda: len(cluster.events("node.joined")) == len(NODES))
    logging.getLogger("cohortq").addHandler(logging.FileHandler(folder / "client.log"))
    client = Client(server.url)
    producer = Producer(cluster.link, client, folder / "journal", options.seed)

    yield "all work ends", list(submit_under_faults(options, producer, faults, cluster.link))
    client.shutdown(cancel_futures=True)
    yield "no process outlives its job", left_running(lambda process: process.name() in ("sh", "sleep"))
    outputs = {job: output_of(job, cluster, faults) for job, each in producer.jobs.items() if each.outlasts_faults}
    faults.stop("node")
    faults.stop("scheduler")
    evidence = Evidence(producer, cluster.events(), folder / "journal", outputs)
    report(evidence, faults)
    for check in CHECKS:
        yield check.__name__.replace("_", " "), list(check(evidence))
    verified = cluster.cli("replay", "--verify", check=False, timeout=None)
    yield "replay --verify passes", [verified.stdout + verified.stderr] if verified.returncode else []
    yield "the views equal a rebuild", list(differences_from_a_rebuild(cluster, faults))
    faults.stop("redis")
    yield "no process is left", left_running(lambda process: True)
    logs = "".join(path.read_text() for path in folder.glob("*.log"))
    yield "nothing logged a traceback", logs.split("Traceback")[1:]


def submit_under_faults(options, producer, faults, link):
    """A share of the jobs goes with each fault. While three shares await an answer, a fault would hit no work."""
    with ThreadPoolExecutor(1) as thread:
        rounds = []
        for number in range(1, options.faults + 1):
            rounds.append(thread.submit(producer.submit_up_to, options.jobs * number // options.faults))
            faults.mend_for(random.uniform(0, BETWEEN_FAULTS_S))  # So that it strikes at any stage of them.
            faults.strike()
            faults.mend_for(BETWEEN_FAULTS_S)
            strike_by = time.monotonic() + RECOVERY_S
            while not rounds[-3:][0].done() and time.monotonic() < strike_by:
                faults.mend_for(0.05)
        rounds.append(thread.submit(producer.finish))
        yield from await_rest(rounds, producer, faults, link)
    for each in rounds:
        each.result()


def await_rest(rounds, producer, faults, link):
    """It waits for as long as what is left keeps shrinking, so that a busy machine fails no run."""
    least, give_up_at = None, 0
    while True:
        faults.mend_for(0.25)
        with suppress(redis.RedisError):
            left = {
                "rounds": sum(not each.done() for each in rounds),
                "faults": sum(bool(victim.harmed_until) for victim in faults.victims),
                **load_of(link)._asdict(),
                "calls": sum(not call.done() for call, _, _ in producer.calls),
            }
            if not any(amounts := tuple(left.values())):
                return
            if least is None or amounts < least:
                least, give_up_at = amounts, time.monotonic() + PATIENCE_S
        if least and time.monotonic() > give_up_at:
            yield f"For {PATIENCE_S} s, these were left: {left}."
            return


def output_of(job, cluster, faults):
    """The job's node may still be on its way back from the last fault."""

    def served():
        faults.mend_for(0.05)
        return cluster.cli("logs", job, check=False).stdout

    return eventually(served)


def differences_from_a_rebuild(cluster, faults):
    server, views = cluster.link.redis, Views(cluster.link)

    def stored():
        eventually(lambda: views.position() == log_head(cluster.link).seq, timeout_s=5 * PATIENCE_S)
        return {
            (key, *item)
            for key in server.keys(views.keys.prefix + "*")
            if server.type(key) in (b"hash", b"zset")  # Nodes keep the running tasks' figures beside the views.
            for item in (server.hgetall(key).items() if server.type(key) == b"hash" else server.zscan_iter(key))
        }

    before = stored()
    faults.stop("projector")
    server.delete(views.keys.position)
    projector = cluster.start_projector("--rebuild", stderr=subprocess.DEVNULL)
    yield from (f"{'Before' if each in before else 'After'}: {each}" for each in sorted(before ^ stored()))
    projector.terminate()


def descendants():
    return [process for process in psutil.Process().children(recursive=True) if is_running(process.pid)]


def left_running(matches):
    """Processes get a few seconds to end."""

    def left():
        with suppress(psutil.NoSuchProcess):
            return [f"{process.pid} {process.cmdline()}" for process in descendants() if matches(process)]
        return left()

    with suppress(AssertionError):
        eventually(lambda: not left(), timeout_s=10)
    return left()


def report(evidence, faults):
    def listed(counts):
        return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))

    outcomes = Counter(outcome for each in evidence.outcomes.values() for outcome in each)
    print(f"Jobs:      {evidence.producer.count:,}, of which {len(evidence.producer.calls):,} calls")
    print(f"Workloads: {listed(outcomes)}")
    print(f"Processes: {len(evidence.starts):,} started, {len(evidence.complete):,} ran to their end")
    print(f"Faults:    {faults.dealt.total()}: {listed(faults.dealt)}")
    print(f"Events:    {len(evidence.events):,}: {listed({kind: len(evidence.logged(kind)) for kind in COUNTED})}")


if __name__ == "__main__":
    sys.exit(main())
