"""Finding the cluster that a command or a client means."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from redis.exceptions import NoPermissionError

from ...events.errors import Unreachable
from ...events.transport.connection import Link, connect
from ...events.transport.retry import first_contact
from ...events.transport.streams import REPLY_TIMEOUT_S
from ...events.transport.urls import redacted
from ...events.version import VERSION
from .local.home import Home, cluster_name
from .local.launch import start_detached
from .local.start_settings import StartSettings, reuse_notice
from .presence import START_UP_S


def open_cluster(url: str | None = None, *, start: bool = False) -> Link:
    """The cluster at `url`, or at COHORTQ_URL, or else the local one. With `start`, that is started if it is down."""
    if url := url or os.environ.get("COHORTQ_URL"):
        return connect(url, cluster_name())
    home = Home.of_user()
    if start:
        with home.starting_or_stopping() as lock:
            home.mark_used()
            if not home.address():
                _start_local_cluster(home, lock)
    if url := home.address():
        tell_of_other_version(home)
        return connect(url, home.cluster)
    raise Unreachable(
        "The local cluster is down. Start it with `cohortq up --detach`, or set COHORTQ_URL. "
        "Any jobs, output and history are kept."
    )


def _start_local_cluster(home: Home, lock: int) -> None:
    """Start it with the settings that it remembers. It stops when idle, unless other machines may depend on it."""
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
    print(f"The local cluster {difference}. Restart it with `cohortq {stop}` and `cohortq up -d`.", file=sys.stderr)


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
