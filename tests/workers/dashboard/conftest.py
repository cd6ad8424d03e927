import os
import shutil

import pytest

from tests.harness import PATIENCE_S, Cli
from tests.workers.dashboard.lab import Dashboard, busy_lab


@pytest.fixture(scope="module")
def lab():
    return busy_lab()


@pytest.fixture(scope="module")
def exported(lab, tmp_path_factory):
    """A dashboard on the lab's export, with no Redis anywhere."""
    cli = Cli(tmp_path_factory.mktemp("lab"))
    yield Dashboard(cli, lab.export(cli.folder / "lab.jsonl"))
    cli.close()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no Chromium on PATH.")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    """It fails its test if a script throws, opens a dialog, or asks another host for anything."""
    faults = []
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request))
        yield page
    assert not faults
