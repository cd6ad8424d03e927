"""The notifier, the producer and the external worker of `examples/`, each killed at random, on a shared cluster.

COHORTQ_EXAMPLE_JOBS sets how many jobs are played. The full size is 2000.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from cohortq.workers.access.health import load_of
from cohortq.workers.access.history.consumer_groups import consumer_reports, first_seq_in_redis
from tests.harness import ROOT, eventually, reserved_port

pytestmark = pytest.mark.skipif(
    not (shutil.which("redis-cli") and shutil.which("setpriv")), reason="It needs redis-cli and setpriv."
)

JOBS = int(os.environ.get("COHORTQ_EXAMPLE_JOBS", 100))
KILLS = max(2, JOBS // 200)  # Of each program.
QUOTA = 8
SECONDS = 2
# It notes when it is at work. One job in ten fails each time, and a few outlast their first time limit.
WORK = """
note() { echo "$GRANT $(date +%s.%N)" >> journal; }
note; [ $((JOB % 97)) != 1 ] || for _ in 1 2 3 4 5; do sleep 0.5; note; done
[ $((JOB % 10)) != 0 ]
"""


@pytest.fixture
def webhook():
    """A server on this machine. Its `posts` are the bodies that it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            with suppress(ValueError, OSError):  # The notifier was killed meanwhile.
                server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(204)
                self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


class Program:
    """An example that is started again whenever it has exited, and killed at some random points of its progress."""

    def __init__(self, start, chance):
        self._start, self._kill_at = start, sorted(chance.sample(range(1, JOBS - QUOTA), KILLS))
        self.process, self._began_at = start(), 0

    def look_after(self, progress):
        if self._kill_at and progress >= max(self._kill_at[0], self._began_at + 1):
            del self._kill_at[0]
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()
        if self.process.poll() not in (None, 0):
            self.process, self._began_at = self._start(), progress


@pytest.mark.timeout(120 + JOBS // 2)
def test_no_failure_goes_unreported_and_no_job_runs_without_quota_or_ends_twice(
    make_server, make_cluster, webhook, tmp_path, monkeypatch
):
    monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path / "home/archive"))  # The projector's, to read it directly.
    make_server(port=(port := reserved_port()), requirepass="secret")
    url = f"redis://default:secret@127.0.0.1:{port}"
    cluster = make_cluster(nodes=0, url=url, shared=True, env={"COHORTQ_LOG_EVENTS": "100", "no_proxy": "127.0.0.1"})
    cluster.publish({"type": "quotas.applied", "queues": {"q": {"quota": {"cpu": QUOTA}}}})
    token, chance = cluster.token("ann"), random.Random(int(os.environ.get("COHORTQ_SEED", 0)))
    job = {"type": "workload.submitted", "queue": "q", "external": True, "time": SECONDS, "retries": 2}
    replies = tmp_path / "replies"
    replies.touch()

    def start(*command, env=(), **streams):
        cluster.cli.started.append(subprocess.Popen(command, cwd=tmp_path, env=cluster.cli.env | dict(env), **streams))
        return cluster.cli.started[-1]

    def receipts():
        return [json.loads(line)[0]["receipts"][0] for line in replies.read_text().splitlines()]

    def produce():
        rest = range(len(receipts()), JOBS)
        (tmp_path / "input").write_text("".join(json.dumps(job | {"key": f"k{number}"}) + "\n" for number in rest))
        with (tmp_path / "input").open() as stdin, replies.open("a") as stdout:
            arguments = ROOT / "examples/produce.sh", "--no-auth-warning", "-u", token
            return start(*arguments, env={"ACCOUNT": "ann"}, stdin=stdin, stdout=stdout)

    def work():
        arguments = ROOT / "examples/external_worker.py", "q", str(SECONDS), "sh", "-c", WORK
        return start(sys.executable, *arguments, env={"COHORTQ_URL": token})

    def notify():
        return start(sys.executable, ROOT / "examples/notify_failures.py", f"http://127.0.0.1:{webhook.server_port}")

    notifier, worker = Program(notify, chance), Program(work, chance)
    eventually(lambda: consumer_reports(cluster.link) and (tmp_path / "q.cursor").exists())
    producer = Program(produce, chance)

    def is_done():
        submitted, unfinished = replies.read_bytes().count(b"\n"), load_of(cluster.link).workloads
        producer.look_after(submitted)
        for program in worker, notifier:
            program.look_after(submitted - unfinished)
        return submitted == JOBS and not unfinished and not consumer_reports(cluster.link)[0].lag_events

    eventually(is_done, 100 + JOBS // 2)

    events = cluster.events()
    submitted = {event["key"]: event["workload"] for event in events if event["type"] == "workload.submitted"}
    assert [receipt["workload"] for receipt in receipts()] == [submitted[f"k{number}"] for number in range(JOBS)]
    ended = [event for event in events if event["type"] == "workload.ended"]
    assert Counter(event["workload"] for event in ended) == Counter(submitted.values())
    failed = {event["key"] for event in ended if event["outcome"] == "failed"}
    assert {post["key"] for post in webhook.posts} == failed and 0 < len(failed) < JOBS
    assert first_seq_in_redis(cluster.link) > 1 and not consumer_reports(cluster.link)[0].loss

    began, over = (
        {e["grant"]: e["time"] for e in events if e["type"] == f"task.{kind}"} for kind in ("started", "finished")
    )
    for grant, at in map(str.split, (tmp_path / "journal").read_text().splitlines()):
        assert began[int(grant)] - 0.01 <= float(at) <= over[int(grant)] + 0.01

    # The admin account has the keys that everyone has on a personal cluster.
    producing = [ROOT / "examples/produce.sh", "--no-auth-warning", "-u", url]
    [reply] = json.loads(subprocess.check_output(producing, input=b'{"type": "workload.submitted"}'))
    assert "a workload needs one" in reply["receipts"][0]["error"]
