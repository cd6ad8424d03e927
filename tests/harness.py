"""Real servers, workers and commands for tests. Each lives in its test's folder, and ends with the test."""

import atexit
import compileall
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import redis

from cohortq.events.transport.connection import connect
from cohortq.events.transport.streams import Sender
from cohortq.events.transport.urls import with_credentials
from cohortq.workers.access.accounts import password_of
from cohortq.workers.access.history import LiveHistory
from cohortq.workers.access.local.server import DURABLE, configuration, server_program

ROOT = Path(__file__).parent.parent
COHORTQ = [sys.executable, "-P", "-m", "cohortq"]
PATIENCE_S = 60

server_program = cache(server_program)


def compile_sources():
    """Write the bytecode once. A process that may not, by its rights or PYTHONDONTWRITEBYTECODE, compiles each time."""
    for layer in "events", "projections", "services", "workers", "cohortq":
        compileall.compile_dir(ROOT / layer, quiet=2)


def eventually(condition, timeout_s=PATIENCE_S):
    """Wait until `condition()` is true, and return its value. Until the deadline, a Redis error counts as false."""
    give_up_at, pause_s = time.monotonic() + timeout_s, 0.005
    while time.monotonic() < give_up_at:
        with suppress(redis.RedisError):
            if value := condition():
                return value
        time.sleep(pause_s := min(0.2, pause_s * 1.5))
    value = condition()
    assert value, f"Still {value!r} after {timeout_s} s."
    return value


def waiting_for(path):
    """A command that runs until there is a file at `path`."""
    return "sh", "-c", f"until [ -e '{path}' ]; do sleep 0.05; done"


def reserved_port():
    """A port that is the caller's until this process ends. It refuses connections until a server listens on it.

    Linux gives out no port that a socket is bound to, yet lets a server that names it, with SO_REUSEADDR, listen there.
    """
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def admin_rules_of_manual():
    """The ACL rules that the manual gives the user `cohortq`: on a server, and on a sentinel."""
    lines = (ROOT / "docs/sharing.md").read_text().splitlines()
    return [line.split()[2:] for line in lines if line.startswith("user cohortq ")]


def is_running(pid):
    """A zombie has ended."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def guards_of_commands(folder):
    """The ids of the living guards that have a command in their journals under `folder`. These outlast a worker."""
    pids = []
    for journal in Path(folder).rglob("guards/*/*/v*.jsonl"):
        with suppress(OSError, ValueError, psutil.Error):
            pid = json.loads(journal.read_text().partition("\n")[0])["guard"]
            if str(journal.with_suffix("")) in psutil.Process(pid).cmdline():
                pids.append(pid)
    return pids


class Server:
    """A real server on a Unix socket in `folder`. Options are those of redis.conf, with `_` for `-`."""

    def __init__(self, folder, **options):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.socket = self.folder / "redis.sock"
        self.url = f"unix://{self.socket}"
        # With no fsync, what was acknowledged still survives the server's death, if not the machine's.
        self.options = DURABLE | {"port": 0, "bind": "127.0.0.1", "unixsocket": self.socket, "appendfsync": "no"}
        self.options |= {name.replace("_", "-"): value for name, value in options.items()}
        self.link = connect(self.url + (f"?password={options['requirepass']}" if "requirepass" in options else ""))
        self.start()

    def start(self):
        (self.folder / "redis.conf").write_text(configuration(self.options | {"logfile": "redis.log"}))
        # Python ignores SIGXFSZ. A server that does too takes a limit on file size for a full disk.
        options = {"cwd": self.folder, "stdin": subprocess.DEVNULL, "restore_signals": False}
        self.process = subprocess.Popen([server_program(), "redis.conf"], **options)
        eventually(lambda: self.process.poll() is not None or self.link.redis.ping())
        assert self.process.poll() is None, (self.folder / "redis.log").read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.link.redis.close()

    def restart(self):
        self.kill()
        self.start()


@contextmanager
def running_sentinel(folder, settings):
    """A real sentinel, whose configuration file has this text. It may not answer yet."""
    (folder / "sentinel.conf").write_text(settings)
    with subprocess.Popen([server_program(), "sentinel.conf", "--sentinel"], cwd=folder) as process:
        try:
            yield
        finally:
            process.kill()


class Cli:
    """Runs `cohortq` as a user would, in `folder`, with a COHORTQ_HOME of its own."""

    def __init__(self, folder, url=None):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("COHORTQ_")}
        self.env |= {"COHORTQ_HOME": str(self.home), "COHORTQ_SHARED": str(self.folder / "shared")}
        self.env |= {"COHORTQ_URL": url} if url else {}
        self.started = []

    def wrapped(self, command, cwd=None):
        """The command line that runs `command` for this user."""
        return list(map(str, command))

    def __call__(self, *args, check=True, env=None, **options):
        """The completed process, with text output. Unless `check` is false, it must have exited 0."""
        options = {"cwd": self.folder, "text": True, "timeout": PATIENCE_S, "input": ""} | options
        command = self.wrapped([*COHORTQ, *args], options["cwd"])
        done = subprocess.run(command, env=self.env | (env or {}), capture_output=True, **options)
        assert not check or done.returncode == 0, f"cohortq {args} exited {done.returncode}:\n{done.stderr}"
        return done

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def submit(self, *args, **options):
        """The new job's id."""
        return self("submit", *args, **options).stdout.strip()

    def refusal(self, *args, **options):
        """The message of a command that must exit 2, with no traceback."""
        done = self(*args, check=False, **options)
        assert done.returncode == 2 and "Traceback" not in done.stderr, f"Exit {done.returncode}:\n{done.stderr}"
        return done.stderr

    def start(self, *args, env=None, **options):
        """A command in the background. Its output shows in a failed test's report, unless `options` redirect it."""
        options = {"cwd": self.folder, "text": True, "stdin": subprocess.DEVNULL} | options
        command = self.wrapped([*COHORTQ, *args], options["cwd"])
        self.started.append(subprocess.Popen(command, env=self.env | (env or {}), **options))
        return self.started[-1]

    def close(self):
        """Kill what was started here, with its descendants, and any local cluster or job that is left."""
        pids = [process.pid for process in self.started if process.poll() is None]
        for path in self.home.rglob("supervisor.pid"):
            with suppress(psutil.NoSuchProcess, FileNotFoundError):  # A killed supervisor's number can be reused.
                if psutil.Process(pid := int(path.read_text())).create_time() < path.stat().st_mtime + 2:
                    pids.append(pid)
        doomed = []
        pids += guards_of_commands(self.folder)
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                doomed += [process := psutil.Process(pid), *process.children(recursive=True)]
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        for process in self.started:
            with process:
                pass
        eventually(lambda: not any(is_running(process.pid) for process in doomed))


class LiveCluster:
    """Worker processes on a real server. `cli` runs commands against it, and `link` reaches its streams."""

    def __init__(self, folder, url, env=None):
        self.url = url
        self.link = connect(url)
        self.cli = Cli(folder, url)
        self.cli.env |= env or {}
        self.schedulers = []
        self.projector = None
        self.nodes = {}

    def start(self, nodes=1, resources="cpu=2", schedulers=1, projector=True, shared=False):
        """Start workers, and wait until a scheduler leads and the nodes (n1, n2, …) have joined."""
        for _ in range(schedulers):
            self.start_scheduler(*["--shared"] * shared)
        if projector:
            self.start_projector()
        for number in range(1, nodes + 1):
            self.start_node(f"n{number}", resources, wait=False)
        if schedulers:
            self.await_event("term.started")
            for name in self.nodes:
                self.await_event("node.joined", node=name)
        return self

    def start_scheduler(self, *flags, **options):
        self.schedulers.append(self.cli.start("worker", "scheduler", *flags, **options))
        return self.schedulers[-1]

    def start_projector(self, *flags, **options):
        self.projector = self.cli.start("worker", "projector", *flags, **options)
        return self.projector

    def start_node(self, name, resources="cpu=2", *flags, wait=True, **options):
        joins = len(self.events("node.joined", node=name))
        self.nodes[name] = self.cli.start("worker", "node", "--name", name, "--resources", resources, *flags, **options)
        if wait:
            eventually(lambda: len(self.events("node.joined", node=name)) > joins)
        return self.nodes[name]

    def publish(self, *events):
        """Send events as a producer, and return their receipts."""
        return Sender(self.link).ask(events, PATIENCE_S)["receipts"]

    def token(self, user, groups=()):
        """Give a user of a shared cluster an account, and return its URL."""
        [receipt] = self.publish({"type": "user.identified", "name": user, "groups": groups})
        assert "error" not in receipt, receipt["error"]
        return with_credentials(self.url, self.link.keys.login(user), password_of(self.link, user))

    def submit(self, *command, **fields):
        """Publish a command with no directory or environment, and return its id. Far quicker than `cli.submit`."""
        [receipt] = self.publish({"type": "workload.submitted", **({"command": command} if command else {}), **fields})
        assert "error" not in receipt, receipt["error"]
        return receipt["workload"]

    def events(self, type=None, **fields):
        """The logged events that have this type and these fields."""
        wanted = (fields | ({"type": type} if type else {})).items()
        return [event for event in LiveHistory(self.link).events(0) if wanted <= event.items()]

    def await_event(self, type, **fields):
        return eventually(lambda: self.events(type, **fields))[0]

    def outcome(self, job):
        """Wait for the job with this id to end."""
        return self.await_event("workload.ended", workload=job)["outcome"]

    def close(self):
        self.cli.close()
        self.link.redis.close()
