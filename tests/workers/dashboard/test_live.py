"""Following a live cluster, in a browser."""

import re
import signal

from playwright.sync_api import expect

from cohortq.workers.access.running_use import publish_running_use
from cohortq.workers.dashboard.source import LiveSource
from tests.harness import eventually, reserved_port
from tests.projections.stage import Stage
from tests.workers.dashboard.lab import Dashboard, part, served, visit

SELECTED = "String(getSelection())"


def test_the_header_says_what_has_stopped_and_clears_again(page, make_server, make_cluster):
    server = make_server(appendfsync="always")
    cluster, token = make_cluster(url=server.url), {"COHORTQ_DASHBOARD_TOKEN": "t" * 16}
    dashboard = Dashboard(cluster.cli, env=token)
    problems, button = page.get_by_role("status"), page.locator("#latest")
    page.set_viewport_size({"width": 390, "height": 200})
    visit(page, dashboard, "nodes")
    expect(button).to_have_class("succeeded")
    page.evaluate("scrollTo(0, 1000)")

    def says(*texts):
        for text in texts:
            expect(problems).to_contain_text(text)
        expect(problems).to_be_in_viewport()
        expect(button).to_have_text("Not live")

    cluster.projector.send_signal(signal.SIGSTOP)
    cluster.submit("true", held=True)
    says("views are behind the log, and don't move")
    for worker in cluster.schedulers[0], cluster.projector:
        worker.kill()
    says("No scheduler leads, so nothing starts. Run `cohortq worker scheduler`.", "No projector runs")
    expect(page.locator(".node .pill")).to_have_text("unknown")
    cluster.start_scheduler()
    cluster.start_projector()
    expect(button).to_have_class("succeeded")

    server.process.send_signal(signal.SIGSTOP)
    says("Redis at", "doesn't answer")
    server.process.send_signal(signal.SIGCONT)
    expect(problems).not_to_contain_text("Redis at")

    dashboard.process.kill()
    says("The dashboard's server doesn't answer")
    expect(page.locator(".node")).to_have_count(0)
    Dashboard(cluster.cli, port=dashboard.port, env=token)
    expect(problems).to_be_hidden()
    expect(page.locator(".node .pill")).to_have_text("ready")


def test_a_request_that_gets_no_answer_times_out(page, odd):
    page.route("**/api/health*", lambda route: None)
    visit(page, odd, "nodes")
    expect(page.get_by_role("status")).to_contain_text("hasn't answered for 3 s")


def test_it_finds_a_local_cluster_that_was_restarted_with_listen(page, cli):
    cli("up", "--detach", "--no-node")
    visit(page, Dashboard(cli), "jobs")
    cli("down")
    expect(page.get_by_role("status")).to_contain_text("The local cluster is down. Start it with")
    cli("up", "--detach", "--no-node", "--listen", f"127.0.0.1:{reserved_port()}")
    expect(page.locator("main")).to_contain_text("There are no jobs yet.")
    expect(page.locator("#latest")).to_have_text("Live")


def test_a_live_job_its_output_and_what_a_refresh_must_not_lose(page, cluster, tmp_path):
    script = f"printf '\\033[1m<b>one\\n'; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo two; echo three >&2"
    with served(LiveSource(cluster.link)) as dashboard:
        visit(page, dashboard, "jobs")
        cluster.submit("sh", "-c", script, name="talker")
        (talker := page.get_by_role("link", name="talker")).select_text()
        array = cluster.submit("sh", "-c", "echo of $1; test $1 != b", "sh", "{}", each=["a", "b", "c"], name="array")
        expect(page.locator("tr", has_text="array")).to_contain_text("1 failed")
        assert page.evaluate(SELECTED) == "talker"

        talker.hover()
        page.mouse.down()
        cluster.submit("true", name="newer", held=True)
        while "newer" not in page.wait_for_event("response", lambda response: "api/jobs" in response.url).text():
            pass
        page.mouse.up()
        expect(page.get_by_label("stdout")).to_have_text("<b>one")

        page.get_by_label("stdout").select_text()
        (tmp_path / "go").touch()
        expect(page.locator(".stream", has_text="three")).to_have_text("stderrthree")
        assert page.evaluate(SELECTED).strip() == "<b>one"
        page.locator("h1").click()
        expect(page.get_by_label("stdout")).to_contain_text("two")
        expect(part(page, "Asked for and used")).to_contain_text(re.compile("Asked for1 cpuCPU time.*Peak memory"))

        cluster.outcome(array)
        visit(page, dashboard, f"job?job={array}")
        expect(page.get_by_label("stdout")).to_have_text("of b")
        held = []
        page.route("**/api/output?*run=0-1-0", lambda route: held.append(route))
        page.get_by_label("Run", exact=True).select_option("0-1-0")
        eventually(lambda: page.evaluate("1") and held)
        expect(page.get_by_label("stdout")).to_have_count(0)
        page.get_by_label("Run", exact=True).select_option("2-1-0")
        expect(page.get_by_label("stdout")).to_have_text("of c")
        held[0].fulfill(json={"stdout": "of a", "stderr": ""})
        page.wait_for_event("response", lambda response: "run=2-1-0" in response.url)
        assert page.get_by_label("stdout").inner_text().strip() == "of c"

        cluster.nodes["n1"].kill()
        expect(part(page, "Output").get_by_role("alert")).to_contain_text("n1, which doesn't answer")
        expect(page.get_by_label("stdout")).to_have_count(0)


def test_the_present_has_idle_gpus_turns_and_expected_starts_from_the_projector(page, make_cluster):
    cluster, stage = make_cluster(nodes=0, schedulers=0), Stage(now=1_700_000_000)
    stage.join("n1", {"cpu": 4, "gpu": 4})
    jobs = [stage.submit(name, user="ana", resources={"gpu": 2}) for name in ("sleepy", "busy")]
    stage.wait(600)
    for user in "ana", "bo":
        stage.submit(f"next-of-{user}", user=user, resources={"gpu": 4})
    stage.write_to(cluster.link)
    cluster.cli("list")
    used = {"index": 0, "rank": None, "seconds": 600, "used": {}}
    tasks = zip(jobs, stage.cluster.grants, (300, 0), strict=True)
    publish_running_use(cluster.link, "n1", [used | {"workload": j, "grant": g, "gpu_idle_s": s} for j, g, s in tasks])
    with served(LiveSource(cluster.link)) as dashboard:
        visit(page, dashboard, "usage")
        expect(part(page, "Idle GPUs").locator("td")).to_have_text(["sleepy", "ana", "default", "2", "5m", "on n1"])
        expect(part(page, "Whose turn it is").locator("tbody .name")).to_have_text(["bo", "ana"])
        visit(page, dashboard, "timeline")
        expect(part(page, "What comes next")).to_contain_text(re.compile("next-of-bo.*next-of-ana"))
        visit(page, dashboard, "jobs?at=@1700000300")
        expect(page.locator("tbody .name")).to_have_text(["busy", "sleepy"])
