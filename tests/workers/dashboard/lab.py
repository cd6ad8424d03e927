"""Simulated logs, and dashboards to look at them with."""

import random
import subprocess
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import uvicorn
from playwright.sync_api import expect

from cohortq.services.intake.receive import Message
from cohortq.services.simulation import Run
from cohortq.workers.dashboard.monitor import Monitor
from cohortq.workers.dashboard.server import listen, make_app
from tests.projections.stage import Stage
from tests.services.histories import manifest

WORK = {
    "vision": (["ana", "ana", "dara"], ["resnet", "vit-base", "segment", "detect"], {"cpu": 8, "gpu": 2}),
    "speech": (["bo", "eli"], ["whisper-ft", "tts", "diarize"], {"cpu": 4, "gpu": 1}),
    "analytics": (["chen"], ["etl", "report", "embed"], {"cpu": 12, "memory": "24Gi"}),
}
LONG_NAME = "a-very-long-name-" * 3 + "of-a-team"
MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"
GRACE_S = 20


def busy_lab():
    """Six hours in the life of a lab, from 08:00 UTC on 2027-01-15."""
    dice = random.Random(5)
    stage = Stage(run_of=lambda workload, index: Run(dice.uniform(1500, 5400), int(dice.random() < 0.08)))
    for name in ("gpu-1", "gpu-2", "gpu-3"):
        stage.join(name, {"cpu": 32, "gpu": 4, "memory": "256Gi"}, labels={"gpu.model": "A100"})
    stage.join("cpu-1", {"cpu": 48, "memory": "128Gi"})
    quotas = {"vision": {"cpu": 32, "gpu": 6}, "speech": {"cpu": 32, "gpu": 6}, "analytics": {"cpu": 48}}
    queues = {name: {"cohort": "lab", "quota": quota, "reclaim": True} for name, quota in quotas.items()}
    stage.tell("quotas.applied", queues=queues)
    for number in range(72):
        vision, speech = (1, 5) if 24 < number < 44 else (5, 2)
        [queue] = dice.choices(list(WORK), [vision, speech, 3])
        users, names, resources = WORK[queue]
        user, name = users[number % len(users)], dice.choice(names)
        command = ["python", f"{name}.py", "--seed", str(number)]
        fields = {"queue": queue, "user": user, "resources": resources, "command": command, "time": "2h"}
        stage.submit(f"{name}-{number}", **fields, labels={"project": "atlas"} if number % 5 == 0 else {})
        stage.wait(dice.uniform(60, 540))
    stage.submit("big-model", queue="vision", user="ana", resources={"cpu": 16, "gpu": 4}, replicas=3, time="1h")
    stage.join("spare", {"cpu": 1})
    stage.kill("spare")
    stage.tell("node.cordoned", node="cpu-1", reason="new fans", **{"from": "in 3h", "for": "2h"})
    return stage


def odd_lab():
    """Forty queues, awkward names, an array with an early failure, and a victim that is slow to exit."""
    runs = {"sweep": lambda index: Run(10, int(index == 3)), "broken": lambda _: Run(300, 1), "brief": lambda _: Run(5)}
    stage = Stage(run_of=lambda workload, index: runs.get(workload.name, lambda _: Run())(index))
    stage.join("n1", {"cpu": 1})
    stage.join("n10", {"cpu": 64})
    names = [f"team{number}" for number in range(1, 40)]
    queues = {name: {"cohort": "c", "quota": {"cpu": 1 if name in names[-2:] else 0}} for name in names}
    queues |= {LONG_NAME: {}, "solo": {"quota": {"cpu": 1}, "preempt": True}}
    stage.tell("quotas.applied", queues=queues, manifests=[manifest("LocalQueue", "door", {"clusterQueue": "solo"})])
    stage.submit("brief", queue="solo", user="bo", selector={}, affinity={"node": "n1"})
    stage.wait(10)
    stage.submit("sweep", queue="door", user="ana", array="0-199", labels={"project": "atlas"})
    stage.wait(2100)
    stage.submit("broken", queue="solo", user="anabel")
    stage.wait(400)
    stage.submit("victim", queue="solo", user="bo", labels={"project": "atlas2"})
    stage.wait(300)
    urgent = {"type": "workload.submitted", "name": "urgent", "command": ["true"], "queue": "solo", "priority": 9}
    stage._run_pass([Message("producer", [urgent])])  # Unlike `submit`, this leaves the victim's exit unreported.
    stage.now += GRACE_S
    stage.wait(300)
    stage.submit("borrower", queue="team9")
    for name in names[:35]:
        stage.submit(queue=name, held=True, user="solo")
    stage.submit(LONG_NAME * 2, queue=LONG_NAME, user=LONG_NAME[:32], resources={"cpu": 64}, labels={"k": LONG_NAME})
    stage.submit(MARKUP, queue=LONG_NAME, user="<b>ana</b>")
    stage.submit(queue=LONG_NAME, command=["\x1b[31mred\x1b]0;title\x07\u202e"])
    call = {"payload": "p", "context": "c", "function": "models.evaluate", "client": "client-1"}
    stage.tell("workload.submitted", name="named-call", queue=LONG_NAME, **call)
    stage.wait(60)
    stage.join("n2", {"cpu": 1})
    return stage


class Dashboard:
    """The command, in a process of its own."""

    def __init__(self, cli, *arguments, port=0, **options):
        self.process = cli.start("dashboard", *arguments, "--port", port, stdout=subprocess.PIPE, **options)
        self.address = self.process.stdout.readline().strip()
        parts = urlsplit(self.address)
        self.port, self.token = parts.port, parts.query.removeprefix("token=")


@contextmanager
def served(source):
    """A dashboard in this process, which starts sooner and obeys `monkeypatch`. Yields what `visit` takes."""
    with listen(0) as listener:
        app = make_app(Monitor(source, lambda: source.link), "token")
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=1))
        server.address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token=token"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield server
        server.should_exit = True
        thread.join()


def visit(page, dashboard, place):
    """Open a page, and wait until all of it is drawn. Only the first visit loads the scripts."""
    page.goto(f"{dashboard.address}#{place}")
    settled(page)
    expect(page.get_by_role("alert")).to_have_count(0)


def settled(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    page.wait_for_selector("main[aria-busy=false]")


def part(page, title):
    return page.get_by_role("region", name=title, exact=True)


def go_to(page, moment):
    page.get_by_label("Go to a time or an event").fill(moment)
    page.keyboard.press("Enter")
