"""The views of a long log with many waiting jobs."""

import shutil
import time
from collections.abc import Iterator

from playwright.sync_api import Browser, sync_playwright

from cohortq.events.transport.streams import log_head
from cohortq.workers.access.views import Views
from tests.harness import eventually
from tests.workers.dashboard.lab import Dashboard

from .figures import Effort, Row, Target, seconds
from .long_log import long_log

# What is timed: the page, and an element that it has once it is drawn.
PAINTS = {
    "queues, figures": ("queues", ".figures"),
    "jobs": ("jobs", "tbody tr"),
    "nodes": ("nodes", ".node"),
    "queues, charts": ("queues", "canvas"),
    "timeline": ("timeline", ".lane"),
    "usage, turns": ("usage", '[aria-label="Whose turn it is"] .answer:not(.loading)'),
}

_PAINTED_MS = """selector => new Promise(done => {
  const look = () => requestAnimationFrame(document.querySelector(selector) ? () => done(performance.now()) : look);
  look();
})"""


def dashboard(effort: Effort) -> Iterator[Row]:
    """The projector and each page's first paint, on a log of a million events with 100,000 jobs waiting."""
    with long_log(effort.count(1_000_000), effort.count(100_000)) as (cluster, path), sync_playwright() as playwright:
        total, views = log_head(cluster.link).seq, Views(cluster.link)
        cluster.start_projector()
        took_s = seconds(eventually, lambda: views.position() == total, 600)
        yield Row("Project, snapshot and archive", "events a second", [total / took_s])

        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        yield from _paints(browser, Dashboard(cluster.cli), "live", effort)
        began, exported = time.perf_counter(), Dashboard(cluster.cli, path)
        yield Row("Open the export", "s", [time.perf_counter() - began])
        with browser.new_context() as context:
            health = exported.address.replace("/?", "/api/health?")
            eventually(lambda: context.request.get(health).json()["reading"] is None, 600)
        yield Row("Read all of the export", "s", [time.perf_counter() - began])
        yield from _paints(browser, exported, "export", effort)


def _paints(browser: Browser, server: Dashboard, source: str, effort: Effort) -> Iterator[Row]:
    def painted_s(place: str, selector: str) -> float:
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(f"{server.address}#{place}", wait_until="commit")
            return page.evaluate(_PAINTED_MS, selector) / 1000

    for what, where in PAINTS.items():
        yield Row(f"Paint {what} ({source})", "s", effort.repeat(painted_s, *where), target=Target("at most", 1))
