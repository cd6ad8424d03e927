import subprocess
import sys
from pathlib import Path

import pytest
import redis
from rq import Queue, Worker

from tests.harness import eventually

HERE = Path(__file__).parent


class Shop:
    """The application's end: an RQ queue on the cluster's server, and ways to wait for its jobs."""

    def __init__(self, url):
        self.redis = redis.Redis.from_url(url)
        self.queue = self.named("default")

    def named(self, name, **options):
        return Queue(name, self.redis, **options)

    def enqueue(self, function, *args, **options):
        return self.queue.enqueue(f"shop.{function}", *args, **options)

    def marks(self, name):
        return [mark.decode() for mark in self.redis.lrange(f"marks:{name}", 0, -1)]

    def block(self, gate, **options):
        """A job that has begun, and holds its slot until the gate is opened."""
        job = self.enqueue("wait_for", gate, **options)
        eventually(lambda: self.marks(gate))
        return job

    def open(self, gate):
        self.redis.set(f"gate:{gate}", 1)

    def ended(self, job):
        eventually(lambda: job.get_status() in ("finished", "failed", "stopped", "canceled"))
        return job.get_status().value

    def result(self, job):
        assert self.ended(job) == "finished", job.latest_result() and job.latest_result().exc_string
        return job.return_value(refresh=True)


@pytest.fixture
def shop(server):
    return Shop(server.url)


@pytest.fixture
def start_rq_worker(cli):
    def start(url, *flags):
        command = [sys.executable, "-m", "rq.cli", "worker", "--quiet", "--url", url, "--path", HERE, *flags]
        cli.started.append(subprocess.Popen(command))

    return start


@pytest.fixture
def start_bridge(shop):
    def start(cluster, *flags, **options):
        bridge = cluster.cli.start("worker", "rq", "--path", HERE, *flags, **options)
        eventually(lambda: bridge.poll() is not None or bridge.pid in [each.pid for each in Worker.all(shop.redis)])
        assert bridge.poll() is None
        return bridge

    return start
