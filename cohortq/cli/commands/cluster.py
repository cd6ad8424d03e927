"""`cohortq up` and `down`: the local cluster."""

import os
from contextlib import ExitStack, suppress
from dataclasses import replace

import click
import redis

from ...events.errors import Refused
from ...events.transport.connection import connect
from ...events.transport.urls import redacted
from ...workers.access.health import load_of
from ...workers.access.local.home import Home
from ...workers.access.local.launch import Settings, prepare, start_detached, stop_supervisor
from ...workers.access.local.listening import bindable_port, join_line, parse_listen, reachable_address
from ...workers.access.local.server import server_program
from ...workers.access.settings import log_to_stderr
from ...workers.supervisor.process import Supervisor
from ..options import given_url, url_option
from ..render.terminal import notice, say
from ..worker_options import parse_resources


@click.command("up")
@click.option("--resources", metavar="K=V,…", multiple=True, help="In place of what is detected, as in cpu=8,gpu=2.")
@click.option("--no-node", is_flag=True, help="Run no jobs on this machine.")
@click.option("--listen", metavar="HOST:PORT", help="Let other machines join, with a password that is made for you.")
@click.option("--detach", "-d", is_flag=True, help="Return once it is up, and leave it running.")
@url_option
def up(resources: tuple[str, ...], no_node: bool, listen: str | None, detach: bool) -> None:
    """Start the local cluster: a server, a scheduler, a projector and a node.

    Example: cohortq up --detach --resources cpu=8,gpu=2
    """
    if parse_resources(resources) and no_node:
        raise Refused("--resources describes the node, and --no-node starts none. Give one of them.")
    host, port = parse_listen(listen) if listen else (None, 0)
    settings = Settings(not no_node, ",".join(resources) or None, host, port, host and reachable_address(host))
    home = _local_home()
    with ExitStack() as foreground:
        with home.starting_or_stopping() as lock:
            if home.address() and _keeps_running(home, settings, detach):
                _announce(home, "The local cluster is already up.")
                return
            settings = replace(settings, port=bindable_port(host, port)) if host else settings
            if detach:
                start_detached(home, settings, lock)
                _announce(home, "The local cluster is up. `cohortq down` stops it.")
                return
            log_to_stderr()
            prepare(home, settings)
            supervisor = foreground.enter_context(Supervisor(home, server_program()))
        _announce(home, "The local cluster is up. Ctrl-C stops it.")
        supervisor.supervise()


@click.command("down")
@click.option("--force", is_flag=True, help="Stop running jobs too. They restart at the next `up`.")
@url_option
def down(force: bool) -> None:
    """Stop the local cluster. Waiting jobs and history are kept.

    Example: cohortq down
    """
    home = _local_home()
    with home.starting_or_stopping():
        if not home.address():
            notice("The local cluster is already down.")
            return
        if not force and (running := _running(home)):
            raise Refused(f"{running}. Wait, cancel, or add --force, after which they restart at the next `up`.")
        stop_supervisor(home)
    notice("The local cluster is down.")


def _local_home() -> Home:
    if given_url():
        raise Refused("`up` and `down` act on the local cluster only. On another server, run `cohortq worker`.")
    if url := os.environ.get("COHORTQ_URL"):
        notice(f"This acts on the local cluster. Other commands use COHORTQ_URL, which is {redacted(url)}.")
    return Home.of_user()


def _keeps_running(home: Home, wanted: Settings, detach: bool) -> bool:
    """Whether the cluster that is up already will do for this `up`.

    If not, it is stopped, provided that a command started it automatically and it runs nothing. Else this refuses.
    """
    stored = Settings.stored_in(home)
    if detach and wanted in (stored, replace(stored, port=0), Settings()):
        home.transient_mark.unlink(missing_ok=True)
        return True
    if not home.transient_mark.exists() or _running(home):
        how = "" if wanted == stored else ", with other settings"
        raise Refused(f"The local cluster is already up{how}. Stop it first, with `cohortq down`.")
    stop_supervisor(home)
    return False


def _running(home: Home) -> str | None:
    with suppress(redis.RedisError):  # A cluster whose server won't start can still be stopped.
        if count := load_of(connect(home.address() or "", home.cluster)).grants:
            return "1 job is running" if count == 1 else f"{count:,} jobs or tasks are running"
    return None


def _announce(home: Home, news: str) -> None:
    notice(news)
    if host := (settings := Settings.stored_in(home)).host:
        notice("To add a machine, run this on it. Whoever has the line can run code on every node.")
        say(join_line(host, settings.port, home.password_file.read_text().strip(), home.cluster))
