"""COHORTQ_SHARED: the folder in which a machine's users find its shared cluster.

Everyone can enter it, and only root can write to it. The data of `up --shared` is in private folders inside it.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from ....events.errors import Refused

USUAL_SHARED_FOLDER = "/var/lib/cohortq"
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class SharedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity_socket = path / "identity.sock"  # It is left in place while its server restarts.
        self.identity_lock = path / "identity.lock"  # Whoever holds it serves the socket.
        self.server_socket = path / "redis.sock"  # Only where `up --shared` runs.
        self.address_file = path / "address"  # The URL, with no password, at which that server listens for others.
        self.name_file = path / "cluster"  # The cluster's name. It marks the machine as one of a shared cluster.

    @classmethod
    def of_machine(cls) -> Self:
        return cls(Path(os.environ.get("COHORTQ_SHARED") or USUAL_SHARED_FOLDER).expanduser().resolve())

    def cluster(self) -> str | None:
        """The name of the shared cluster that the folder holds, if it holds one."""
        return _read_public(self.name_file)

    def address(self) -> str | None:
        return _read_public(self.address_file)

    def prepare(self) -> None:
        """Make the folder, whatever the umask. Refuses one in which another user could have put something."""
        try:
            for folder in (*reversed(self.path.parents), self.path):
                if not folder.exists():
                    folder.mkdir(0o755, exist_ok=True)
                    folder.chmod(0o755)
            found = self.path.stat()
            was_open = found.st_mode & _OTHERS_WRITE
            if found.st_uid != 0 or (was_open and (found.st_mode & stat.S_ISVTX or any(self.path.iterdir()))):
                raise Refused(
                    f"A shared cluster needs a folder that only root can write to, and others can write to "
                    f"{self.path}. Move that away, or set COHORTQ_SHARED."
                )
            if stat.S_IMODE(found.st_mode) != 0o755:
                self.path.chmod(0o755)
        except OSError as error:
            raise Refused(f"A shared cluster can't use {self.path}: {error.strerror}. Set COHORTQ_SHARED.") from None

    @contextmanager
    def short_path(self) -> Iterator[Path]:
        """The folder's path through a descriptor, as a socket's address is limited to about 100 bytes."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield Path(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)

    def parent_that_others_control(self) -> Path | None:
        """A folder above this one in which a user other than root could put another in its place."""
        for parent in self.path.parents:
            found = parent.stat()
            if found.st_uid != 0 or (found.st_mode & _OTHERS_WRITE and not found.st_mode & stat.S_ISVTX):
                return parent
        return None


def _read_public(path: Path) -> str | None:
    try:
        return path.read_text()
    except OSError:  # Also where the folder is some user's private COHORTQ_HOME.
        return None


def closed_to_others(path: Path) -> Path | None:
    """The first folder or file on the way to `path` whose mode keeps other users from reading it, if there is one."""
    for way in path.absolute(), path.resolve():
        for step in (*reversed(way.parents), way):
            if not step.stat().st_mode & (stat.S_IXOTH if step.is_dir() else stat.S_IROTH):
                return step
    return None
