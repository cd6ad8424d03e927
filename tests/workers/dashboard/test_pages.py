"""The pages, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.projections.stage import Stage
from tests.workers.dashboard.lab import Dashboard

PAGES = ("queues", "nodes", "timeline", "jobs")


def visit(page, dashboard, place):
    page.goto("about:blank")
    page.goto(f"{dashboard.address}#{place}")
    page.wait_for_selector("main[aria-busy=false]")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_queues_show_use_borrowing_and_lending_over_time(page, exported, lab):
    visit(page, exported, "queues")
    for queue in lab.projection().queues():
        for use in filter(lambda use: use["nominal"], queue["quotas"]):
            card = page.locator(".queue", has=page.get_by_role("heading", name=queue["name"]))
            expect(card).to_contain_text(f"{use['resource']}{use['used']} of {use['nominal']}")
            expect(
                card.get_by_role("img", name=f"Use of {use['resource']} over time").locator("canvas")
            ).to_be_visible()
    expect(page.locator(".borrows").first).to_be_visible()
    expect(page.locator(".lends").first).to_be_visible()


def test_a_gpu_leads_to_the_job_that_holds_it(page, exported):
    visit(page, exported, "nodes")
    expect(page.locator(".gpus li")).to_have_count(12)
    expect(page.locator(".node").first).to_contain_text(re.compile(r"Maintenance is planned from .* \(new fans\)"))
    page.locator(".gpus a").first.click()
    expect(page.locator(".heading .pill")).to_have_text("running")


def test_the_timeline_has_a_bar_for_each_admission(page, exported, lab):
    visit(page, exported, "timeline")
    expect(page.locator(".timeline h2")).to_have_text(["cpu-1", "gpu-1", "gpu-2", "gpu-3"])
    expect(page.locator(".lane a")).to_have_count(sum(len(event.get("spots", ())) for event in lab.events))


def test_a_job_is_found_and_explained_by_keyboard_alone(page, exported):
    visit(page, exported, "jobs")
    page.keyboard.press("/")
    page.keyboard.type("BIG ana")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".why")).to_contain_text("12 gpu")
    expect(page.locator("main")).to_contain_text("workload.submitted")


def test_a_victims_page_says_who_preempted_it(page, exported, lab):
    preemption = next(event for event in lab.events if event["type"] == "workload.preempted")
    visit(page, exported, f"job?job={preemption['workload']}")
    expect(page.locator("main")).to_contain_text(re.compile(f"Preempted by .* under the rule {preemption['rule']}"))


def test_the_slider_moves_every_page_to_the_past_and_back(page, exported, lab):
    first_job = next(event for event in lab.events if event["type"] == "workload.submitted")
    visit(page, exported, "jobs")
    page.get_by_role("slider").fill(str(first_job["seq"]))
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody .pill")).to_have_text("pending")
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".lane a")).to_have_count(1)
    page.get_by_role("slider").press("Home")
    page.get_by_role("link", name="Nodes").click()
    expect(page.locator(".node")).to_have_count(1)
    page.get_by_role("button", name="End").click()
    expect(page.locator(".node")).to_have_count(4)


def test_a_typed_time_or_a_click_on_a_chart_moves_the_slider(page, exported):
    visit(page, exported, "queues")
    page.locator(".u-over").first.click()
    expect(page).to_have_url(re.compile(r"at=\d+$"))
    page.get_by_label("Go to a time or an event").fill("teatime")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not a moment")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_no_page_is_wider_than_a_phone_in_either_scheme(page, exported, scheme):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme=scheme)
    for place in (*PAGES, "job?job=big-model"):
        visit(page, exported, place)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, place
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 128) == (scheme == "dark")


def test_markup_and_terminal_escapes_stay_text(page, cli):
    stage, markup = Stage(), "<script>alert(1)</script><img src=x onerror=alert(2)>"
    stage.join("n1", {"cpu": 1})
    job = stage.submit(markup, user="<b>ana</b>")
    stage.submit(command=["\x1b[31mred\x1b]0;title\x07\u202e"])
    dashboard = Dashboard(cli, stage.export(cli.folder / "odd.jsonl"))
    for place in (f"job?job={job}", "timeline", "jobs"):
        visit(page, dashboard, place)
        expect(page.locator("main")).to_contain_text(markup)
        expect(page.locator("main script, main img")).to_have_count(0)
    expect(page.locator("main")).to_contain_text(r"\x1b[31mred\x1b]0;title\x07\u202e")


def test_a_live_page_follows_a_job_and_its_output(page, cluster, tmp_path):
    visit(page, Dashboard(cluster.cli), "jobs")
    expect(page.locator("main")).to_contain_text("There are no jobs yet.")
    script = f"printf '\\033[1m<b>one\\n'; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo two >&2"
    cluster.submit("sh", "-c", script, name="talker")
    page.get_by_role("link", name="talker").click()
    expect(page.get_by_label("stdout")).to_have_text("<b>one")
    (tmp_path / "go").touch()
    expect(page.get_by_label("stderr")).to_have_text("two")
    expect(page.locator(".heading .pill")).to_have_text("succeeded")
