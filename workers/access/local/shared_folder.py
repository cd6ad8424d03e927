"""COHORTQ_SHARED: the folder in which a machine's users find its shared cluster.

Everyone can enter it, and only root can write to it. The data of `up --shared` is in private folders inside it.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from ....events.errors import Refused

USUAL_SHARED_FOLDER = "/var/lib/cohortq"
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class SharedFolder:
    def __init__(self, path: Path) -> None:
        self._as_written = path.absolute()  # It may lead through links.
        self.path = path = path.resolve()
        self.identity_socket = path / "identity.sock"  # It is left in place while its server restarts.
        self.identity_lock = path / "identity.lock"  # Whoever holds it serves the socket.
        self.server_socket = path / "redis.sock"  # Only where `up --shared` runs.
        self.address_file = path / "address"  # The URL, with no password, at which that server listens for others.
        self.name_file = path / "cluster"  # The cluster's name. It marks the machine as one of a shared cluster.

    @classmethod
    def of_machine(cls) -> Self:
        return cls(Path(os.environ.get("COHORTQ_SHARED") or USUAL_SHARED_FOLDER).expanduser())

    def cluster(self) -> str | None:
        """The name of the shared cluster that the folder holds, if it holds one."""
        return _read_public(self.name_file)

    def address(self) -> str | None:
        return _read_public(self.address_file)

    def prepare(self) -> None:
        """Make the folder, whatever the umask. Refuses one that another user could fill or replace."""
        try:
            for step in _steps_to(self._as_written):
                if not os.path.lexists(step):
                    with suppress(FileExistsError):
                        step.mkdir(0o755)
                        step.chmod(0o755)
                if step != self.path and _others_control(step):
                    raise Refused(
                        f"Users other than root control {step}, so they could replace {self._as_written}, and become "
                        "root. Let only root own and write to it, or set COHORTQ_SHARED."
                    )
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


def _steps_to(path: Path) -> Iterator[Path]:
    """Each folder and link that is passed on the way to an absolute path, in order, with links followed."""
    for each in (*reversed(path.parents), path):
        yield (step := each.parent.resolve() / each.name)
        if step.is_symlink():
            with suppress(FileNotFoundError):
                step.stat()  # It raises for a loop.
            yield from _steps_to(step.parent / step.readlink())


def _others_control(step: Path) -> bool:
    """Whether a user other than root could change a link, or replace what root has in a folder."""
    found = step.lstat()
    is_open = stat.S_ISDIR(found.st_mode) and found.st_mode & _OTHERS_WRITE and not found.st_mode & stat.S_ISVTX
    return found.st_uid != 0 or bool(is_open)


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
