"""`cohortq up` and `down`: the local cluster, which is personal or shared."""

import os
import socket
import sys
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext

import click

from ...events.errors import Refused
from ...events.moments import format_time
from ...events.transport.connection import connect
from ...events.transport.urls import redacted
from ...events.values.durations import format_duration
from ...workers.access.local.home import Home
from ...workers.access.local.launch import await_supervisors_end, prepare, start_detached, stop_supervisor
from ...workers.access.local.listening import join_line, parse_listen
from ...workers.access.local.server import server_program
from ...workers.access.local.shared_folder import SharedFolder
from ...workers.access.local.start_settings import StartSettings, reuse_notice
from ...workers.access.locate import is_in_job, shared_folder_in_use, tell_of_other_version, tell_of_personal_cluster
from ...workers.access.settings import log_to_stderr
from ...workers.access.unix_users import sole_user
from ...workers.node.kept_commands import KeptCommand, kept_commands
from ...workers.supervisor.activity import why_not_idle
from ...workers.supervisor.process import Supervisor, workers_url
from ...workers.supervisor.sharing import obstacles_for_users, shed_callers_settings
from ..options import given_url, url_option
from ..render.terminal import notice, say
from ..worker_options import parse_resources


@click.command("up")
@click.option("--shared", is_flag=True, help="For every Unix user of its machines, each as themselves. Needs root.")
@click.option("--resources", metavar="K=V,…", multiple=True, help="In place of what is detected, as in cpu=8,gpu=2.")
@click.option("--node/--no-node", default=None, help="Whether to run jobs on this machine. At first it does.")
@click.option("--listen", metavar="HOST:PORT", help="Let other machines join, with a password that is made for you.")
@click.option("--forget", is_flag=True, help="Drop the settings that it remembers from its last start.")
@click.option("--detach", "-d", is_flag=True, help="Return once it is up, and leave it running.")
@url_option
def up(
    shared: bool, resources: tuple[str, ...], node: bool | None, listen: str | None, forget: bool, detach: bool
) -> None:
    """Start the local cluster: a server, a scheduler, a projector and a node. It remembers its settings.

    Example: cohortq up --detach --resources cpu=8,gpu=2
    """
    if parse_resources(resources) and node is False:
        raise Refused("--resources describes the node, and --no-node starts none. Give one of them.")
    flags = node, ",".join(resources) or None, parse_listen(listen) if listen else None
    home = _local_home(shared, may_be_new=shared)
    if is_in_job() and not home.address():
        raise Refused("A job has its cluster, and starts no other. If this one must, unset COHORTQ_JOB for it.")
    if home.shared:
        shed_callers_settings()
        for obstacle in obstacles_for_users(home.shared):
            notice(obstacle)
    with ExitStack() as foreground:
        with home.starting_or_stopping() as lock:
            earlier = StartSettings() if forget else StartSettings.remembered_in(home)
            settings = earlier.with_flags(*flags).with_environment()
            if home.address() and _keeps_running(home, settings, detach, forget):
                _announce(home, f"The {home.kind} cluster is already up.")
                tell_of_other_version(home)
                return
            given = StartSettings().with_flags(*flags).with_environment().as_typed()
            if reused := [each for each in settings.as_typed() if each in earlier.as_typed() and each not in given]:
                notice(f"Starting the {home.kind} cluster. {reuse_notice(reused)}")
            if detach:
                start_detached(home, settings, lock)
                _announce(home, f"The {home.kind} cluster is up. `cohortq down` stops it.")
                return
            log_to_stderr()
            prepare(home)
            supervisor = foreground.enter_context(Supervisor(home, settings, server_program()))
        _announce(home, f"The {home.kind} cluster is up. Ctrl-C stops it.")
        supervisor.supervise()


@click.command("down")
@click.option("--shared", is_flag=True, help="Stop the shared cluster, even if COHORTQ_HOME names another.")
@click.option("--keep-jobs", is_flag=True, help="Leave running jobs for the next `up` to adopt, as for an upgrade.")
@click.option("--force", is_flag=True, help="Stop this machine's running jobs too. They restart at the next `up`.")
@url_option
def down(shared: bool, keep_jobs: bool, force: bool) -> None:
    """Stop the local cluster, if nothing runs in it. Waiting jobs and history are kept.

    Example: cohortq down --keep-jobs
    """
    if keep_jobs and force:
        raise Refused("--keep-jobs leaves running jobs alone, and --force stops them. Give one of them.")
    home = _local_home(shared)
    with home.starting_or_stopping():
        if was_up := bool(home.address()):
            if force:
                notice(f"Stopping the {home.kind} cluster. Running jobs get their queue's grace period.")
            else:
                _refuse_if_jobs_would_suffer(home, keep_jobs)
            stop_supervisor(home, end_jobs=force)
        else:
            await_supervisors_end(home)
        news = f"The {home.kind} cluster is {'down' if was_up else 'already down'}."
        with _kept_commands(home) as kept:
            if force:
                _end(kept)
            elif kept:
                news += f" {_running_on(kept)}"
                if not keep_jobs:
                    raise Refused(f"{news} `cohortq down --force` stops what runs.")
    notice(news)


def _local_home(shared: bool, *, may_be_new: bool = False) -> Home:
    """The cluster that `up` and `down` act on. On a machine of a shared one, that is it, unless COHORTQ_HOME is set."""
    if given_url():
        raise Refused("`up` and `down` act on the local cluster only. On another server, run `cohortq worker`.")
    if url := os.environ.get("COHORTQ_URL"):
        notice(f"This acts on the local cluster. Other commands use COHORTQ_URL, which is {redacted(url)}.")
    if not (folder := SharedFolder.of_machine() if shared else shared_folder_in_use()):
        return Home.of_user()
    tell_of_personal_cluster()
    if os.geteuid() != 0 or sys.platform != "linux":
        raise Refused(
            "Only root can start or stop a shared cluster, on Linux: use sudo."
            if shared
            else f"This machine has a shared cluster ({folder.path}), which only root starts and stops. For a cluster "
            "of your own, set COHORTQ_HOME, as in COHORTQ_HOME=~/.local/share/cohortq."
        )
    home = Home.in_shared(folder)
    if folder.cluster() not in (None, home.cluster):
        raise Refused(
            f"{folder.path} holds the shared cluster {folder.cluster()!r}, and COHORTQ_CLUSTER is {home.cluster!r}. "
            "Unset that, or give each cluster a COHORTQ_SHARED of its own."
        )
    if folder.cluster() and not (may_be_new or home.settings_file.exists()):
        raise Refused(
            f"This machine is a node of a shared cluster ({folder.path}) that `up` didn't start here. Start or stop "
            "its `cohortq worker node`, or set COHORTQ_HOME for a cluster of your own."
        )
    folder.prepare()
    return home


def _keeps_running(home: Home, wanted: StartSettings, detach: bool, forget: bool) -> bool:
    """Whether the cluster that is up already will do for this `up`.

    If not, it is stopped, provided that a command started it automatically and it runs nothing. Else this refuses.
    """
    running = StartSettings.remembered_in(home)
    differs = wanted != running if forget else wanted.flags() != running.flags()
    if detach and not differs:
        home.transient_mark.unlink(missing_ok=True)
        return True
    if not home.transient_mark.exists() or why_not_idle(home):
        how = f", with other settings ({' '.join(running.as_typed()) or 'no flags'})" if differs else ""
        raise Refused(
            f"The {home.kind} cluster is already up{how}. Stop it with `cohortq down --keep-jobs`, and run this again."
        )
    stop_supervisor(home, end_jobs=False)
    return False


def _refuse_if_jobs_would_suffer(home: Home, keep_jobs: bool) -> None:
    can_keep_jobs = home.running_version() is not None
    if (keep_jobs and can_keep_jobs) or not (reason := why_not_idle(home)):
        return
    if can_keep_jobs:
        choices = "Add --keep-jobs to leave jobs running for the next `up`, or --force"
    else:
        choices = "It runs the first release, whose jobs end with it. Wait for them, or use --force"
    raise Refused(f"{reason} {choices} to stop them, after which they restart at the next `up`.")


def _kept_commands(home: Home) -> AbstractContextManager[list[KeptCommand]]:
    """The commands that the local node has left running. The cluster must be down."""
    settings = StartSettings.remembered_in(home)
    if not settings.node:  # A worker of this machine's name is then someone else's to stop.
        return nullcontext([])
    return kept_commands(connect(workers_url(home, settings), home.cluster), home.root, socket.gethostname())


def _running_on(kept: list[KeptCommand]) -> str:
    jobs, loss = ("1 job runs", "it is") if len(kept) == 1 else (f"{len(kept):,} jobs run", "the first is")
    until = min(command.until for command in kept)
    left = format_duration(max(0, int(until - time.time())))
    return f"{jobs} on here. Run `cohortq up` by {format_time(until)} (in {left}), or {loss} killed."


def _end(kept: list[KeptCommand]) -> None:
    for command in kept:
        command.stop()
    for command in kept:
        command.await_end()


def _announce(home: Home, news: str) -> None:
    notice(f"{news} Every user of this machine can use it, as with `cohortq run -- id`." if home.shared else news)
    if host := (settings := StartSettings.remembered_in(home)).host:
        if home.shared:
            notice("To add a machine, run this on it as root. Whoever has the line is root on every node.")
        else:
            notice(
                f"All work runs as {sole_user() or 'root'} here, and as the worker's user on other nodes, whoever "
                "submits it. To run each user's work as that user, use `sudo cohortq up --shared`."
            )
            notice("To add a machine, run this on it. Whoever has the line can run code on every node.")
        say(join_line(host, settings.port, home.password(), home.cluster))
