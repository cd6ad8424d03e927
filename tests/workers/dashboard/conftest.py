"""One browser and two exports serve all of these tests.

`TEST_BROWSER=firefox` runs them in Firefox. For Firefox ESR 153, install Playwright 1.61: 1.66 needs a newer Firefox.
"""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from cohortq.workers.access.history import Export
from cohortq.workers.dashboard.source import ExportSource
from tests.harness import PATIENCE_S, Cli
from tests.workers.dashboard.lab import Dashboard, busy_lab, odd_lab, served

PROGRAMS = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox", "firefox-esr")}


@pytest.fixture(scope="package")
def lab():
    return busy_lab()


@pytest.fixture(scope="package")
def exported(lab, tmp_path_factory):
    """A dashboard on the lab's export, with no Redis anywhere. Its clocks are those of Berlin."""
    cli = Cli(tmp_path_factory.mktemp("lab"))
    yield Dashboard(cli, lab.export(cli.folder / "lab.jsonl"), env={"TZ": "CET-1CEST,M3.5.0,M10.5.0/3"})
    cli.close()


@pytest.fixture(scope="package")
def odd_stage():
    return odd_lab()


@pytest.fixture(scope="package")
def odd(odd_stage, tmp_path_factory):
    source = ExportSource(Export(odd_stage.export(tmp_path_factory.mktemp("odd") / "odd.jsonl")))
    source.reading.join()
    with served(source) as dashboard:
        yield dashboard


@pytest.fixture(scope="package")
def browser():
    name = os.environ.get("TEST_BROWSER", "chromium")
    if not (program := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"There is no {name} on PATH.")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        if name == "firefox":  # This channel drives an ordinary Firefox, through WebDriver BiDi.
            yield playwright.firefox.launch(executable_path=program, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture(scope="package")
def context(browser):
    """Its zone is that of no server, so any time that a page took from the browser would be wrong."""
    with browser.new_context(viewport={"width": 1280, "height": 900}, timezone_id="Asia/Kathmandu") as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        yield context


@pytest.fixture
def page(context):
    """It fails its test if a script throws, breaks the security policy, opens a dialog, or asks another host."""
    faults = []
    with context.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Security" in message.text and faults.append(message))
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request))
        yield page
    assert not faults
