"""The views of a long log with many waiting jobs: the projector, `list`, and the dashboard's first paint.

python -m benchmarks.dashboard [--events 1000000] [--waiting 100000]

A paint is timed from the start of navigation, in a fresh browser context, until the page's data is on the screen.
"""

import argparse
import gc
import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.replay import QUEUES, measure, write_log
from cohortq.events.codec import encode
from cohortq.events.connection import Link
from cohortq.events.streams import log_head
from cohortq.services.cycle import settle
from cohortq.services.intake import receive
from cohortq.services.passes import Pass
from cohortq.workers.history import Export, Keeper
from cohortq.workers.projector import YOUNG_OBJECTS, Projector
from tests.dashboard.lab import Dashboard
from tests.harness import Cli, Server

# What is timed: the page, and an element that it has once it is drawn.
PAINTS = {
    "queues, figures": ("queues", ".figures"),
    "jobs": ("jobs", "tbody tr"),
    "nodes": ("nodes", ".node"),
    "queues, charts": ("queues", "canvas"),
    "timeline": ("timeline", ".lane"),
}
TRIES = 5
JOBS_IN_PASS = 1000

_PAINTED_MS = """selector => new Promise(done => {
  const look = () => requestAnimationFrame(document.querySelector(selector) ? () => done(performance.now()) : look);
  look();
})"""


def add_waiting(path: Path, jobs: int) -> None:
    cluster, position = Export(path).state_at()
    with path.open("ab") as file:
        for first in range(0, jobs, JOBS_IN_PASS):
            step = Pass(cluster, cluster.now + 1)
            job = {"type": "workload.submitted", "command": ["python", "sweep.py"], "resources": {"cpu": 16, "gpu": 1}}
            numbers = range(first, min(jobs, first + JOBS_IN_PASS))
            receive(step, [job | {"name": f"sweep-{at}", "queue": QUEUES[at % len(QUEUES)]} for at in numbers])
            settle(step)
            lines, position = encode(step.events, position)
            file.write(b"\n".join([*lines, b""]))


def project(link: Link, path: Path) -> None:
    for lines, events in Export(path).batches():
        with link.redis.pipeline(transaction=False) as pipeline:
            for line, event in zip(lines, events, strict=True):
                pipeline.xadd(link.keys.log, {"event": line}, f"{event['seq']}-0")
            pipeline.execute()
    gc.set_threshold(YOUNG_OBJECTS)
    head, projector = log_head(link), Projector(link, Keeper(link))

    def catch_up() -> None:
        while projector.position != head:
            projector.advance()

    measure(f"Project, snapshot and archive {head.seq:,} events", catch_up, head.seq)


def time_paints(browser: Browser, dashboard: Dashboard, source: str) -> None:
    for what, (place, selector) in PAINTS.items():
        took_s = []
        for _ in range(TRIES):
            with browser.new_context() as context:
                page = context.new_page()
                page.goto(f"{dashboard.address}#{place}", wait_until="commit")
                took_s.append(page.evaluate(_PAINTED_MS, selector) / 1000)
        print(f"{f'Paint {what} ({source})':<58}{took_s[0]:7.2f} s first, {statistics.median(took_s):.2f} s median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--waiting", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="cohortq-") as folder, sync_playwright() as playwright:
        path = Path(folder, "log.jsonl")
        write_log(path, max(1, options.events - options.waiting))
        add_waiting(path, options.waiting)
        server = Server(Path(folder, "redis"))
        cli = Cli(folder, server.url)
        os.environ["COHORTQ_HOME"] = str(cli.home)
        try:
            project(server.link, path)
            for flags in ([], ["--all"], ["--queue", QUEUES[0], "--state", "pending"], ["--json"]):
                measure(" ".join(["cohortq list", *flags]), partial(cli, "list", *flags))
            chromium = shutil.which("chromium")
            browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
            time_paints(browser, Dashboard(cli), "live")
            began, exported = time.perf_counter(), Dashboard(cli, path)
            print(f"{'Open the export':<58}{time.perf_counter() - began:7.2f} s")
            time_paints(browser, exported, "export")
        finally:
            cli.close()
            server.kill()


if __name__ == "__main__":
    main()
