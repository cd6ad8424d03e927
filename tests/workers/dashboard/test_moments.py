"""Going to the past and back, in a browser."""

import re
import threading

import pytest
from playwright.sync_api import expect

from cohortq.projections.views import projection
from cohortq.services.simulation import Run
from cohortq.workers.access.history import Export
from cohortq.workers.access.history.retention import Retention
from cohortq.workers.dashboard import source as sources
from cohortq.workers.dashboard.source import ExportSource
from tests.projections.stage import Stage
from tests.workers.dashboard.lab import go_to, part, served, visit


def test_a_typed_time_is_that_time_of_the_log_in_the_zone_that_the_page_names(page, exported, lab):
    """The browser is in Kathmandu, the server in Berlin, and no event came at that time."""
    assert not any(event["time"] == 1_800_000_030 for event in lab.events)
    visit(page, exported, "jobs")
    assert page.evaluate("new Date().getTimezoneOffset()") == -345
    go_to(page, "09:00:30")
    expect(page.locator("#moment")).to_contain_text("2027-01-15 09:00:30 CET (UTC+01:00)")
    expect(page.locator("tbody td[data-title=Time]")).to_have_text(["30s"])
    go_to(page, "2h ago")
    expect(page.locator("#moment")).to_contain_text("2027-01-15 13:00:")
    for written, refusal in ("17:00", "outside the log, which runs from 2027-01-15 09:00:00"), ("tea", "not a moment"):
        go_to(page, written)
        expect(page.get_by_role("alert")).to_contain_text(refusal)


def test_the_slider_goes_by_time_and_moves_every_page(page, exported):
    visit(page, exported, "nodes")
    page.get_by_role("slider").fill("500")
    expect(page.locator("#moment")).to_contain_text("2027-01-15 12:00:")
    page.get_by_role("slider").press("Home")
    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("button", name="End").click()
    expect(page.locator("tbody tr")).to_have_count(73)


def test_back_undoes_each_move_and_the_search_box_follows(page, exported):
    visit(page, exported, "queues")
    caption, search, steps = page.locator("#moment"), page.get_by_role("searchbox"), []

    def drag_slider():
        box = page.get_by_role("slider").bounding_box()
        page.mouse.move(box["x"] + 200, box["y"] + box["height"] / 2)
        page.mouse.down()
        page.mouse.move(box["x"] + 100, box["y"] + box["height"] / 2, steps=5)
        page.mouse.up()

    for move in drag_slider, lambda: go_to(page, "14:00"), page.locator(".u-over").first.click:
        steps.append((page.url, caption.inner_text()))
        move()
        expect(page).not_to_have_url(steps[-1][0])
        expect(caption).to_have_text(re.compile(f"^(?!{re.escape(steps[-1][1])}).* event"))
        page.wait_for_selector("main[aria-busy=false]")
    search.press_sequentially("vis")
    expect(page.locator(".queue")).to_have_count(1)
    page.go_back()
    expect(search).to_have_value("")
    expect(page.locator(".queue")).to_have_count(3)
    for url, text in reversed(steps):
        page.go_back()
        expect(page).to_have_url(url)
        expect(caption).to_have_text(text)


@pytest.fixture
def long_log(monkeypatch, tmp_path):
    """A log that is long for its limits: a moment is folded from a late snapshot, and the views keep 100 jobs."""
    monkeypatch.setattr(Retention, "events_between_snapshots", lambda *_: 100)
    monkeypatch.setattr(sources, "LEAD_IN_EVENTS", 100)
    monkeypatch.setattr(sources, "EVENTS_IN_STEP", 200)
    monkeypatch.setattr(projection, "JOBS_KEPT", 100)
    runs = {"array": lambda index: Run(5, 1) if index == 0 else Run()}
    stage = Stage(run_of=lambda workload, index: runs.get(workload.name, lambda _: Run(5))(index))
    stage.join("n1", {"cpu": 4})
    stage.submit("array", array="0-1")
    for number in range(150):
        stage.submit(f"job{number}", user="ana" if number % 2 else "bo")
        stage.wait(10)
    return stage, Export(stage.export(tmp_path / "long.jsonl"))


def test_the_past_has_true_totals_and_any_job_of_the_log(page, long_log):
    stage, export = long_log
    ids = {event["name"]: event["workload"] for event in stage.events if event["type"] == "workload.submitted"}
    (source := ExportSource(export)).reading.join()
    with served(source) as dashboard:
        visit(page, dashboard, f"jobs?at={ids['job140']}")
        expect(page.get_by_role("navigation", name="States")).to_contain_text("succeeded 140")
        expect(page.locator("tr", has_text="job60")).to_contain_text("succeeded")
        expect(page.locator("tr", has_text="array")).to_contain_text("23m 20s0 of 2 succeeded, 1 failed, 1 running")
        expect(page.locator("main")).to_contain_text("50 jobs ended too long ago for lists and filters")
        for job in "job60", ids["job0"]:
            visit(page, dashboard, f"job?job={job}&at={ids['job140']}")
            expect(page.locator(".heading .pill")).to_have_text("succeeded")
            expect(part(page, "Runs").locator("tbody tr")).to_have_count(1)
        visit(page, dashboard, f"timeline?at={ids['job140']}")
        expect(page.locator("main")).to_contain_text("The log is read only from")
        page.get_by_role("searchbox").fill("job0")
        expect(page.locator('.lane a[title^="job0 "]')).to_have_count(1)


def test_a_long_export_is_shown_while_it_is_read(page, long_log, monkeypatch):
    (_, export), may_go_on = long_log, threading.Event()
    monkeypatch.setattr(sources, "OPENING_S", 0)
    monkeypatch.setattr(sources, "_let_requests_in", may_go_on.wait)
    with served(ExportSource(export)) as dashboard:
        visit(page, dashboard, "jobs")
        expect(page.get_by_role("status")).to_contain_text("still being read")
        expect(page.get_by_role("link", name="job1", exact=True)).to_be_visible()
        may_go_on.set()
        expect(page.get_by_role("navigation", name="States")).to_contain_text("succeeded 150")
        expect(page.get_by_role("status")).to_be_hidden()
