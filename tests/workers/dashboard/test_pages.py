"""What each page shows, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from cohortq.projections.views.accounting import row_names_by
from cohortq.workers.access.history import Export
from cohortq.workers.access.history.accounting import tally_usage
from cohortq.workers.dashboard.answers import jobs, timeline
from tests.workers.dashboard.lab import GRACE_S, LONG_NAME, MARKUP, part, settled, visit

PAGES = ("queues", "nodes", "timeline", "jobs", "usage")


def bar(page, title):
    return page.locator(f'.lane a[title^="{title} "]:not(.estimate)')


def style_of(element, name):
    return element.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def test_queues_show_use_borrowing_and_lending_over_time(page, exported, lab):
    visit(page, exported, "queues")
    for queue in lab.projection().queues():
        for use in filter(lambda use: use["nominal"], queue["quotas"]):
            card = page.locator(".queue", has=page.get_by_role("heading", name=queue["name"]))
            expect(card).to_contain_text(f"{use['resource']}{use['used']} of {use['nominal']} in use")
            expect(card.get_by_label(f"Use of {use['resource']} over time").locator("canvas")).to_be_visible()


def test_among_forty_queues_the_borrower_and_its_lenders_come_first_under_a_summary(page, odd):
    visit(page, odd, "queues")
    assert page.locator(".queue h2").all_inner_texts()[:3] == ["team9", "team38", "team39"]
    expect(part(page, "Borrowing")).to_contain_text("borrowed by team9 1lent by team38 0.5, team39 0.5")
    expect(page.locator("main")).to_contain_text("11 more queues are not shown")


def test_nodes_say_what_is_free_who_has_each_gpu_and_when_and_why_one_died(page, exported):
    visit(page, exported, "nodes")
    expect(page.locator(".node").first).to_contain_text(re.compile(r"Maintenance is planned from .* \(new fans\)"))
    expect(page.locator(".node", has_text="gpu-3")).to_contain_text("gpu0 of 4 free")
    expect(page.locator(".node.dead")).to_contain_text(re.compile(r"Dead since 2027-01-15 15:.*, as it was killed"))
    page.get_by_role("searchbox").fill("model=a100")
    expect(page.locator(".node")).to_have_count(3)
    job, user = page.locator(".gpus li:has(a)").first.locator(".cut").all_inner_texts()
    page.locator(".gpus a").first.click()
    expect(page.locator(".heading")).to_contain_text(f"{job}running")
    expect(part(page, "Details")).to_contain_text(f"User{user}")


def test_filters_are_exact_and_the_counts_follow_them(page, odd):
    names, states = page.locator("tbody .name"), page.get_by_role("navigation", name="States")
    visit(page, odd, "queues?search=solo")
    page.get_by_role("link", name="solo").click()  # A user has that name too, and `sweep` came through a LocalQueue.
    expect(names).to_have_text(["urgent", "victim", "broken", "sweep", "brief"])
    expect(states).to_have_text("allrunning 1pending 1succeeded 1failed 2cancelled 0")
    states.get_by_text("failed").click()
    expect(names).to_have_text(["broken", "sweep"])
    page.get_by_role("link", name="ana", exact=True).click()
    expect(names).to_have_text(["sweep"])
    expect(states).to_have_text("allrunning 0pending 0succeeded 0failed 1cancelled 0")
    visit(page, odd, "jobs")
    page.get_by_role("combobox", name="label").fill("project=atlas")
    page.keyboard.press("Enter")
    expect(names).to_have_text(["sweep"])
    expect(states).to_contain_text("pending 0")
    page.get_by_label("Clear the label").click()
    expect(states).to_contain_text("pending 37")


def test_search_finds_what_a_row_shows_and_a_cut_list_says_so(page, odd, monkeypatch):
    monkeypatch.setattr(jobs, "JOBS_SHOWN", 5)
    visit(page, odd, "jobs")
    for words, found in ("failed", ["broken", "sweep"]), ("evaluate", ["named-call"]), ("too little", ["victim"]):
        page.get_by_role("searchbox").fill(words)
        expect(page.locator("tbody .name")).to_have_text(found)
    page.get_by_role("searchbox").fill("held")
    expect(page.locator("main")).to_contain_text("30 older jobs are not shown")


def test_a_job_is_found_and_explained_by_keyboard_alone(page, exported):
    visit(page, exported, "jobs")
    page.keyboard.press("/")
    page.keyboard.type("BIG ana")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="big-model").press("Enter")
    expect(page.locator(".why")).to_contain_text(
        re.compile("12 gpu.* of ana, in vision, holds 2 gpu.*expected to start")
    )
    expect(part(page, "Events")).to_contain_text("workload.submitted")


def test_a_jobs_page_says_who_preempted_it_and_who_held_it_up(page, exported, lab):
    preemption = next(event for event in lab.events if event["type"] == "workload.preempted")
    visit(page, exported, f"job?job={preemption['workload']}")
    expect(part(page, "How it waited")).to_contain_text(re.compile(f"Preempted by .* the rule {preemption['rule']}"))
    visit(page, exported, "job?job=detect-63")
    expect(part(page, "How it waited")).to_contain_text(re.compile(r"held up by \S+-\d+ of "))


def test_an_arrays_early_failure_comes_first_and_any_task_has_a_page(page, odd):
    visit(page, odd, "job?job=sweep")
    expect(part(page, "Details")).to_contain_text("Failed taskstask 3")
    expect(part(page, "Runs").locator("tbody tr").first).to_contain_text(re.compile("^task 3.*exit code 1"))
    expect(part(page, "Runs")).to_contain_text("150 more runs not shown")
    expect(part(page, "Events").locator("tbody tr").first).to_contain_text("indexes=3 exit_code=1")
    page.get_by_label("Open a task").fill("17")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("task=17$"))
    expect(page.locator(".heading")).to_contain_text("succeededtask 17 of job")
    expect(part(page, "Runs").locator("tbody tr")).to_have_count(1)
    expect(part(page, "Events").locator("tbody code")).to_contain_text(["admitted", "started", "finished"])
    expect(part(page, "Events")).not_to_contain_text("indexes=3")


def test_the_timeline_has_a_bar_for_each_run_and_goes_on_with_estimates(page, exported, lab):
    visit(page, exported, "timeline")
    expect(page.locator(".timeline h2")).to_have_text(["cpu-1", "gpu-1", "gpu-2", "gpu-3", "spare", "Expected starts"])
    runs = sum(event["type"] == "task.started" for event in lab.events)
    expect(page.locator(".lane a:not(.estimate)")).to_have_count(runs)
    now = page.locator(".future").first.bounding_box()["x"]
    for what in "expected to end", "reserved a start", "expected to start", "maintenance until":
        assert page.locator(f'.lane [title*="{what}"]').first.bounding_box()["x"] >= now - 1
        expect(part(page, "What comes next")).to_contain_text(what)
    start = part(page, "What comes next").locator("tr", has_text="big-model").locator("td").first.inner_text()
    visit(page, exported, "jobs")
    expect(page.locator("tr", has_text="big-model").locator(".estimated")).to_have_text(start)


def test_a_preemptors_bar_starts_once_its_victim_has_exited_and_fates_look_different(page, odd, odd_stage):
    urgent = odd_stage.jobs()["urgent"]
    assert urgent["started_at"] == urgent["submitted_at"] + GRACE_S
    visit(page, odd, f"timeline?at=@{urgent['submitted_at'] + 5}")
    expect(bar(page, "victim")).to_have_attribute("title", re.compile("preempted$"))
    expect(bar(page, "urgent")).to_have_count(0)
    visit(page, odd, "timeline")
    expect(bar(page, "urgent")).to_have_attribute("title", re.compile(" · 6m · running$"))
    looks = [
        [style_of(bar(page, job), name) for name in ("boxShadow", "backgroundImage")] for job in ("broken", "victim")
    ]
    assert [[each == "none" for each in look] for look in looks] == [[False, True], [True, False]]


def test_the_timeline_zooms_keeps_its_colours_and_finds_a_job_older_than_its_last_bars(
    page, odd, odd_stage, monkeypatch
):
    monkeypatch.setattr(timeline, "BARS_SHOWN", 20)
    visit(page, odd, "timeline")
    expect(page.locator("main")).to_contain_text(re.compile(r"\d+ earlier bars not shown"))
    expect(bar(page, "brief")).to_have_count(0)
    colour, width = style_of(bar(page, "broken"), "backgroundColor"), bar(page, "broken").bounding_box()["width"]
    box, y = bar(page, "broken").bounding_box(), page.locator(".axis").bounding_box()["y"] + 10
    page.mouse.move(box["x"], y)
    page.mouse.down()
    page.mouse.move(box["x"] + width, y)
    page.mouse.up()
    settled(page)
    assert bar(page, "broken").bounding_box()["width"] > 2 * width
    page.get_by_role("link", name="Fit").click()
    page.get_by_role("searchbox").fill(f"{odd_stage.jobs()['brief']['id']} bo n1")
    expect(bar(page, "brief")).to_be_visible()
    assert style_of(bar(page, "brief"), "backgroundColor") == colour
    visit(page, odd, "nodes")
    page.get_by_role("link", name="n1", exact=True).click()
    expect(page.locator(".timeline h2")).to_have_text(["n1"])


def test_usage_has_the_hours_of_the_command_and_each_users_turn(page, exported, lab, tmp_path):
    visit(page, exported, "usage")
    export = Export(lab.export(tmp_path / "lab.jsonl"))
    for by in "user", "queue":
        [rows] = tally_usage(export, row_names_by(by), [0, float("inf")], None)
        cells = [[row["name"], *(f"{round(row[each], 1):g}" for each in ("gpu_hours", "cpu_hours"))] for row in rows]
        expect(part(page, f"By {by}").locator("td")).to_have_text([cell for row in cells for cell in row])
        expect(part(page, f"By {by}").get_by_label("GPU-hours over time").locator("i").first).to_be_visible()
    first = part(page, "Whose turn it is").locator("tr", has_text="ana").last
    expect(first.locator("td")).to_contain_text(["vision", "ana", "1", "gpu-hours", "5", "detect-64"])
    page.get_by_role("link", name="hour", exact=True).click()
    expect(part(page, "By user")).to_contain_text("since 2027-01-15 14:00:00")


def test_no_page_is_wider_than_its_screen_and_cut_names_are_whole_on_hover(page, odd):
    for place in (*PAGES, f"job?job={LONG_NAME * 2}", "job?job=sweep", "jobs"):
        visit(page, odd, place)
        for width in 360, 800, 1000, 1280:
            page.set_viewport_size({"width": width, "height": 740})
            page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth", timeout=5000)
            assert page.evaluate(
                "[...document.querySelectorAll('.card')].every(it => it.scrollWidth <= it.offsetWidth)"
            )
    page.set_viewport_size({"width": 390, "height": 740})
    expect(page.locator("tr", has_text="victim").get_by_text("too little quota")).to_be_visible()
    expect(page.get_by_role("link", name=LONG_NAME, exact=True).first).to_have_attribute("title", LONG_NAME)


def test_the_page_takes_its_look_from_the_system(page, browser, odd):
    if browser.browser_type.name == "firefox":
        pytest.skip("Firefox ESR can't be told to prefer another colour scheme.")
    visit(page, odd, "nodes")
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        red = int(re.search(r"\d+", style_of(page.locator("body"), "backgroundColor"))[0])
        assert (red < 128) == (scheme == "dark")


def test_markup_and_terminal_escapes_stay_text(page, odd, odd_stage):
    for place in (f"job?job={odd_stage.jobs()[MARKUP]['id']}", "timeline", "jobs"):
        visit(page, odd, place)
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("main script, main img, td b")).to_have_count(0)
    expect(page.locator("main")).to_contain_text(r"\x1b[31mred\x1b]0;title\x07\u202e")
