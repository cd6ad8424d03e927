"""What `up --shared` sees to before it starts anything."""

import os
import pwd
import sys
from collections.abc import Iterator
from pathlib import Path

import redis

from ..access.local.shared_folder import SharedFolder, closed_to_others


def shed_callers_settings() -> None:
    """Drop what sudo may have kept of its caller: root must not run a server from that user's cache, or write there."""
    os.umask(0o022)  # The umask of work that brings none.
    if os.environ.get("SUDO_UID", "0") != "0":
        os.environ["HOME"] = pwd.getpwuid(0).pw_dir
        os.environ.pop("XDG_CACHE_HOME", None)


def obstacles_for_users(folder: SharedFolder) -> Iterator[str]:
    """What would keep users from the cluster, each with what to do about it."""
    installation = sys.executable, os.__file__, redis.__file__, __file__
    if closed := next(filter(None, (closed_to_others(Path(file)) for file in installation)), None):
        yield (
            f"Other users can't run this installation of cohortq, as they may not read {closed}. Install one that they "
            "can, as with `umask 022; /usr/bin/python3 -m venv /opt/cohortq`, and start the cluster with that."
        )
    if closed := closed_to_others(folder.path):
        yield f"Other users can't reach {folder.path}, as they may not enter {closed}. Set another COHORTQ_SHARED."
