"""Finding the cluster that a command or a client means."""

import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from redis.exceptions import NoPermissionError

from ...events.errors import Refused, Unreachable
from ...events.transport.connection import Link, connect
from ...events.transport.retry import first_contact
from ...events.transport.streams import REPLY_TIMEOUT_S
from ...events.transport.urls import redacted
from ...events.version import VERSION
from .identity.asking import RESTART_PATIENCE_S, ask_identity
from .local.home import Home, cluster_name, data_folder
from .local.shared_folder import SharedFolder
from .presence import START_UP_S

JOBS_PATIENCE_S = 60.0  # For how long a job waits for its node's worker, which may be restarting, to show it the way.


def open_cluster(url: str | None = None, *, start: bool = False) -> Link:
    """The first of these that is there: `url`, COHORTQ_URL, COHORTQ_URL_FILE, the shared cluster, the personal one.

    With `start`, the personal cluster is started if it is down, but never from inside a job.
    """
    if url := url or os.environ.get("COHORTQ_URL"):
        return connect(url, cluster_name())
    if file := os.environ.get("COHORTQ_URL_FILE"):
        return connect(_read_url(file, JOBS_PATIENCE_S if is_in_job() else 0), cluster_name(), lambda: _read_url(file))
    if folder := shared_folder_in_use():
        tell_of_personal_cluster()
        return _open_shared(folder)
    return _open_personal(Home.of_user(), start=start and not is_in_job())


def open_for_worker(url: str | None = None) -> Link:
    """As `open_cluster`, for a scheduler, a projector or a node. Those need the admin account."""
    is_named = url or os.environ.get("COHORTQ_URL") or os.environ.get("COHORTQ_URL_FILE")
    if not is_named and os.geteuid() == 0 and (folder := shared_folder_in_use()):
        home = Home.in_shared(folder)
        if url := home.address():
            return connect(url, home.cluster)
    if (link := open_cluster(url)).keys.account:
        raise Refused(
            f"A worker needs the admin account's URL, and this is {link.keys.account}'s. Set COHORTQ_URL as in the "
            "line that `cohortq up --shared --listen` prints."
        )
    return link


def is_in_job() -> bool:
    return "COHORTQ_JOB" in os.environ


def shared_folder_in_use() -> SharedFolder | None:
    """The folder of the shared cluster that a command with no URL means, if it means one.

    COHORTQ_HOME chooses another folder, except in a job, which may have that from its submitter or its shell.
    """
    if is_in_job() and os.environ.get("COHORTQ_SHARED"):
        return SharedFolder.of_machine()
    chooses_home = os.environ.get("COHORTQ_HOME") and not is_in_job()
    folder = SharedFolder(data_folder()) if chooses_home else SharedFolder.of_machine()
    return folder if folder.cluster() else None


@cache
def tell_of_personal_cluster() -> None:
    """Print a notice, once, if this user's own cluster is still up on a machine whose shared one now comes first."""
    if is_in_job() or os.environ.get("COHORTQ_HOME"):
        return
    with suppress(Refused, OSError, RuntimeError):  # HOME may be another user's, or unknown.
        if (home := Home.of_user()).address():
            command = f"COHORTQ_HOME={shlex.quote(str(home.root))} cohortq"
            print(
                "Commands now use this machine's shared cluster, but your personal one is still up. "
                f"See its jobs with `{command} list`, and stop it with `{command} down`.",
                file=sys.stderr,
            )


def _read_url(file: str, patience_s: float = 0) -> str:
    give_up_at = time.monotonic() + patience_s
    while True:
        try:
            return Path(file).read_text(errors="replace").strip()
        except OSError as error:
            if not isinstance(error, FileNotFoundError) or time.monotonic() >= give_up_at:
                raise Unreachable(f"COHORTQ_URL_FILE names {file}, which can't be read: {error.strerror}.") from None
        time.sleep(0.05)


def _open_shared(folder: SharedFolder) -> Link:
    may_be_restarting = os.path.exists(folder.identity_socket)
    identity = ask_identity(folder, JOBS_PATIENCE_S if is_in_job() else RESTART_PATIENCE_S * may_be_restarting)
    link = connect(identity.url, renew=lambda: ask_identity(folder).url)
    if (wanted := cluster_name(link.keys.cluster)) != link.keys.cluster:
        raise Refused(
            f"COHORTQ_CLUSTER is {wanted!r}, but this machine's shared cluster is {link.keys.cluster!r}. Unset it, or "
            "name the other cluster with COHORTQ_URL, COHORTQ_SHARED or COHORTQ_HOME."
        )
    if identity.version != VERSION:
        print(f"The shared cluster runs cohortq {identity.version} here, and this is {VERSION}.", file=sys.stderr)
    return link


def _open_personal(home: Home, *, start: bool) -> Link:
    if start:
        with home.starting_or_stopping() as lock:
            home.mark_used()
            if not home.address():
                _start_local_cluster(home, lock)
    if url := home.address():
        tell_of_other_version(home)
        return connect(url, home.cluster)
    if is_in_job():
        raise Unreachable(
            "This job has lost the variables that lead to its cluster, and starts no other. Set COHORTQ_URL."
        )
    raise Unreachable(
        "The local cluster is down. Start it with `cohortq up --detach`, or set COHORTQ_URL. "
        "Any jobs, output and history are kept."
    )


def _start_local_cluster(home: Home, lock: int) -> None:
    """Start it with the settings that it remembers. It stops when idle, unless other machines may depend on it."""
    from .local.launch import start_detached  # Here, as most commands find the cluster up.
    from .local.start_settings import StartSettings, reuse_notice

    settings = StartSettings.remembered_in(home)
    until = "It stays up for other machines." if settings.host else "It stops after a minute with no work or client."
    print(f"Starting the local cluster. {until}", file=sys.stderr)
    if reused := settings.as_typed():
        print(reuse_notice(reused), file=sys.stderr)
    start_detached(home, settings, lock, transient=not settings.host)


def tell_of_other_version(home: Home) -> None:
    """Print a notice if the local cluster, which is up, runs another version of cohortq than this process."""
    if (running := home.running_version()) == VERSION:
        return
    if running:
        difference, stop = f"runs cohortq {running}, and this is {VERSION}", "down --keep-jobs"
    else:
        difference, stop = "still runs the first release of cohortq", "down"
    print(
        f"The {home.kind} cluster {difference}. Restart it with `cohortq {stop}` and `cohortq up -d`.", file=sys.stderr
    )


def led_clusters(link: Link) -> list[str]:
    """The clusters on this server that have a scheduler."""
    pattern = link.keys.presence("scheduler:*").replace(f"{{{link.keys.cluster}}}", "{*}")
    channels: Any = link.redis.pubsub_channels(pattern)
    return sorted({channel.decode().partition("{")[2].partition("}")[0] for channel in channels})


def never_led(link: Link, led: list[str]) -> str:
    """The message for a cluster that has no log. `led` names the server's clusters that do have a scheduler."""
    others = [name for name in led if name != link.keys.cluster]
    named = ", ".join(map(repr, others[:10])) + ", …" * (len(others) > 10)
    hint = f" Check COHORTQ_CLUSTER: this server has {named}." if others else ""
    return f"The cluster {link.keys.cluster!r} at {redacted(link.url)} has never had a scheduler.{hint}"


def check_cluster(link: Link, tell: Callable[[str], object]) -> None:
    """Warn through `tell` if the cluster has never had a scheduler, as its name may be mistyped.

    If the server has other clusters, this then raises unless a scheduler starts in a moment.
    """
    first_contact(link, lambda: _check_cluster(link, tell), REPLY_TIMEOUT_S)


def _check_cluster(link: Link, tell: Callable[[str], object]) -> None:
    with suppress(NoPermissionError):  # A user who may not list channels may still submit.
        if link.redis.exists(link.keys.log) or link.keys.cluster in (led := led_clusters(link)):
            return
        tell(never_led(link, led))
        give_up_at = time.monotonic() + START_UP_S
        while led and link.keys.cluster not in led_clusters(link):
            if time.monotonic() >= give_up_at:
                raise Unreachable(f"There is no cluster {link.keys.cluster!r}. `cohortq worker scheduler` starts one.")
            time.sleep(0.05)
