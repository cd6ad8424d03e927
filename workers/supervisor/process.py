"""Runs a local cluster: starts its processes, keeps them running, and stops them in order."""

import logging
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar

import redis

from ...events.codec import Position
from ...events.errors import Refused
from ...events.transport.connection import connect
from ...events.transport.streams import log_head
from ...events.version import VERSION
from ..access.history.follower import LogFollower
from ..access.identity.serving import serve_identities
from ..access.local.home import Home, locked, write_private, write_public
from ..access.local.launch import KEEP_JOBS_SIGNAL
from ..access.local.listening import bindable_port, network_url, reachable_address
from ..access.local.server import DURABLE, configuration
from ..access.local.shared_folder import SharedFolder
from ..access.local.start_settings import StartSettings
from ..access.presence import is_present
from ..access.views import PROJECTOR
from .children import SupervisedProcess, start_watchdog
from .idleness import OWN_CONNECTION, Idleness, idle_timeout_s

T = TypeVar("T")

logger = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0
_START_PATIENCE_S = 300.0  # A large history takes a while to load.
_LARGEST_LOG_BYTES = 16 << 20
_END_JOBS_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def workers_url(home: Home, settings: StartSettings) -> str:
    """The URL by which the supervisor and its workers reach the server."""
    return f"{home.server_url(listens=bool(settings.host))}?client_name={OWN_CONNECTION}"


class Supervisor:
    """Runs the cluster while entered. Enter it in the main thread, holding `Home.starting_or_stopping`.

    Its node's jobs are ended only if SIGTERM, SIGINT or SIGHUP asks for that once the cluster is up. However else it
    stops, they run on under their guards, and the node of the next start adopts them.
    """

    def __init__(self, home: Home, settings: StartSettings, server_program: str) -> None:
        self._home, self._settings, self._server_program = home, settings, server_program
        self._ends_jobs = self._serves_users = False
        self._idle_timeout_s = idle_timeout_s()
        self._children: list[SupervisedProcess] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        # A pipe, as a `Queue` isn't safe in a signal handler. A `SimpleQueue` is, but in Python 3.11 its `get` waits
        # for ever if a short timeout runs out just as it begins.
        self._signals, writing_end = os.pipe()
        for number in (*_END_JOBS_SIGNALS, KEEP_JOBS_SIGNAL, signal.SIGCHLD):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Honour nohup.
                signal.signal(number, lambda number, _: os.write(writing_end, bytes([number])))
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        # A command that comes meanwhile waits, and then starts the cluster anew.
        self._home.url_file.unlink(missing_ok=True)
        self._stack.close()

    def supervise(self) -> None:
        """Restart children that end, until a signal comes or a cluster that started by itself has gone idle."""
        idleness = Idleness(self._home, self._link, self._idle_timeout_s)
        while not (stop_signal := self._sleep(_LOOK_EVERY_S)):
            self._exit_if_home_removed()
            for child in self._children:
                child.keep_running()
            self._bound_logs()
            if self._home.transient_mark.exists() and idleness.has_lasted():
                # Whoever holds the lock is about to use the cluster, or to stop it.
                with suppress(BlockingIOError), self._home.starting_or_stopping(wait=False):
                    if self._home.transient_mark.exists() and idleness.has_lasted():
                        logger.info("The local cluster stops, as it has no work and no client.")
                        self._home.url_file.unlink()
                        return
        self._ends_jobs = stop_signal in _END_JOBS_SIGNALS

    def _exit_if_home_removed(self) -> None:
        """Exit if our folder is gone, as `down` can't find us then. We tidy nothing: a new cluster may be there."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._home.supervisor_lock.stat(), os.fstat(self._lock)):
                return
        logger.error("%s was removed, so the local cluster ends.", self._home.folder)
        os._exit(1)

    def _sleep(self, longest_s: float) -> int | None:
        """Sleep until a child ends or is due to restart. Returns the signal that tells us to stop, if one came."""
        due_in_s = [child.restart_at - time.monotonic() for child in self._children if child.restart_at]
        if not select.select([self._signals], [], [], max(0, min([longest_s, *due_in_s])))[0]:
            return None
        [number] = os.read(self._signals, 1)
        return None if number == signal.SIGCHLD else number

    def _start(self) -> None:
        """Start the server and the workers. They are stopped in the opposite order."""
        home, stack = self._home, self._stack
        self._lock = stack.enter_context(locked(home.supervisor_lock))
        for path, text in (home.pid_file, str(os.getpid())), (home.version_file, VERSION):
            write_private(path, text)
            stack.callback(path.unlink, missing_ok=True)
        stack.callback(self._close_to_users)
        self._group = stack.enter_context(start_watchdog()).pid

        self._start_server()
        own_url = workers_url(home, self._settings)
        self._link = connect(own_url, home.cluster)
        self._await(self._server_answers)
        if self._settings.node:  # Before the server has loaded its data, as jobs wait only so long to be adopted.
            node = self._start_worker(own_url, "node", *self._node_flags())
            stack.callback(self._stop_node, node)
        head = self._await(lambda: log_head(self._link))
        self._start_worker(own_url, "projector")
        if self._settings.node:
            self._await_join_behind_old_reports()
        # The scheduler stops first, so it starts nothing while the node stops, and never finds the node silent.
        self._start_worker(own_url, "scheduler", *(["--shared"] if home.shared else []))
        self._await_events(head, {"term.started", "node.joined"} if self._settings.node else {"term.started"})
        self._await(lambda: is_present(self._link, PROJECTOR))
        if home.shared:
            self._open_to_users(home.shared)
        self._settings.remember_in(home)
        write_private(home.url_file, home.server_url(listens=bool(self._settings.host)))

    def _open_to_users(self, folder: SharedFolder) -> None:
        serve_identities(self._link, folder)
        self._serves_users = True
        if host := self._settings.host:
            write_public(folder.address_file, network_url(host, self._settings.port))
        else:
            folder.address_file.unlink(missing_ok=True)

    def _close_to_users(self) -> None:
        """With no socket, commands say at once that the cluster is down. With a dead one, they wait for a restart."""
        if self._home.shared and self._serves_users:
            self._home.shared.identity_socket.unlink(missing_ok=True)

    def _server_answers(self) -> bool:
        with suppress(redis.BusyLoadingError):
            self._link.redis.ping()
        return True

    def _node_flags(self) -> list[str]:
        host = self._settings.host
        given = {"resources": self._settings.resources, "address": host and reachable_address(host)}
        return [f"--{flag}={value}" for flag, value in given.items() if value]

    def _await_join_behind_old_reports(self) -> None:
        """If the inbox holds anything, wait until the node's join is there too.

        The scheduler then reads both in one pass. Otherwise, reports of the node's last worker could make it give work
        to that worker, which has ended.
        """
        inbox, start = self._link.keys.inbox, b"-"
        marks = b'"node.joined"', f'"node":"{socket.gethostname()}"'.encode()

        def has_joined() -> bool:
            nonlocal start
            entries: Any = self._link.redis.xrange(inbox, start, count=1000)
            start = b"(" + entries[-1][0] if entries else start
            return any(all(mark in fields.get(b"event", b"") for mark in marks) for _, fields in entries)

        self._await(lambda: not self._link.redis.xlen(inbox) or has_joined())

    def _stop_node(self, node: SupervisedProcess) -> None:
        """Stop the node's worker. If its jobs are to end, wait for as long as their grace periods take."""
        if self._ends_jobs:
            # The worker ends its jobs when it is told twice. Two signals of one kind could reach it as one.
            node.send(signal.SIGTERM, signal.SIGINT)
            server = self._children[0]
            self._children = [server]  # From now on only it is restarted, as it is to take the jobs' outcomes.
            while node.process.poll() is None and not self._sleep(_LOOK_EVERY_S):
                server.keep_running()
        node.stop(signal.SIGUSR1)

    def _start_server(self) -> None:
        if host := self._settings.host:
            self._settings = replace(self._settings, port=bindable_port(host, self._settings.port))
        home, settings, path = self._home, self._settings, self._home.socket_path()
        options: dict[str, object] = {**DURABLE, "port": settings.port, "unixsocket": path, "loglevel": "warning"}
        options["unixsocketperm"] = 666 if home.shared else 600
        if settings.host:
            options["bind"] = settings.host
        if settings.host or home.shared:
            options["requirepass"] = home.password()
        write_private(home.folder / "redis.conf", configuration(options))
        lock = self._stack.enter_context(locked(home.server_lock))
        home.server_log_file.touch(0o600)
        log = self._stack.enter_context(home.server_log_file.open("ab"))
        command = [self._server_program, "redis.conf"]
        self._start_child("server", command, pass_fds=[lock], umask=0o077, stdout=log, stderr=subprocess.STDOUT)

    def _start_worker(self, url: str, role: str, *flags: str) -> SupervisedProcess:
        place = {"COHORTQ_URL": url, "COHORTQ_HOME": str(self._home.root), "COHORTQ_CLUSTER": self._home.cluster}
        if self._home.shared:
            place["COHORTQ_SHARED"] = str(self._home.root)
        command = [sys.executable, "-P", "-m", "cohortq", "worker", role, *flags]
        environment = os.environ | self._settings.variables | place
        return self._start_child(role, command, env=environment, stdout=subprocess.DEVNULL)

    def _start_child(self, name: str, command: list[str], **options: object) -> SupervisedProcess:
        child = SupervisedProcess(name, command, cwd=self._home.folder, process_group=self._group, **options)
        self._children.append(child)
        self._stack.callback(child.stop)
        return child

    def _await_events(self, after: Position, types: set[str]) -> None:
        """Wait until an event of each of these types has been logged."""
        log = LogFollower(self._link, after)

        def read_on() -> bool:
            types.difference_update(event["type"] for event in log.read(block_s=0.2).events)
            return not types

        self._await(read_on)

    def _await(self, result: Callable[[], T]) -> T:
        """Wait for a true result. A child that ends during the start would only end again, so that fails the start."""
        give_up_at = time.monotonic() + _START_PATIENCE_S
        while time.monotonic() < give_up_at:
            with suppress(redis.RedisError):
                if value := result():
                    return value
            for child in self._children:
                if (code := child.process.poll()) is not None:
                    raise Refused(
                        f"The local {child.name} ended at once, with status {code}.{self._last_log_line(child)}"
                    )
            if self._sleep(0.005):
                raise Refused("The local cluster was stopped as it started.")
        raise Refused(f"The local cluster didn't start within {_START_PATIENCE_S:g} s. See {self._home.log_file}.")

    def _last_log_line(self, child: SupervisedProcess) -> str:
        log = self._home.server_log_file if child.name == "server" else self._home.log_file
        if log == self._home.log_file and not (log.exists() and os.path.samestat(log.stat(), os.fstat(2))):
            return ""  # In the foreground, they are on the terminal already.
        return f" The last line of {log} is: " + log.read_text(errors="replace").strip().rpartition("\n")[2]

    def _bound_logs(self) -> None:
        for log in (self._home.log_file, self._home.server_log_file):
            with suppress(FileNotFoundError):
                if log.stat().st_size > _LARGEST_LOG_BYTES:
                    os.truncate(log, 0)
