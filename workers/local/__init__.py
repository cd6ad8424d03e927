"""The local cluster: an embedded server and one of each worker, under a supervisor."""

import os
import sys

from ...events.connection import Link, connect
from ...events.errors import Unreachable
from .home import Home, cluster_name, data_folder
from .launch import Settings, start_detached

__all__ = ["cluster_name", "data_folder", "open_cluster"]


def open_cluster(url: str | None = None, *, start: bool = False) -> Link:
    """The cluster at `url`, or at COHORTQ_URL, or else the local one. With `start`, that is started if it is down."""
    if url := url or os.environ.get("COHORTQ_URL"):
        return connect(url, cluster_name())
    home = Home.of_user()
    if start:
        with home.starting_or_stopping() as lock:
            home.mark_used()
            if not home.address():
                print("Starting the local cluster. It stops after a minute with no work or client.", file=sys.stderr)
                start_detached(home, Settings(), lock, transient=True)
    if url := home.address():
        return connect(url, home.cluster)
    raise Unreachable(
        "The local cluster is down. Start it with `cohortq up --detach`, or set COHORTQ_URL. "
        "Any jobs, output and history are kept."
    )
