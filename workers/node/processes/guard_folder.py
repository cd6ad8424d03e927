"""Where a node's guards keep their sockets and journals, so that the node's next worker finds them.

In `FOLDER/guards/NODE/` there are:

- `HISTORY-BOOT/`, the guards' folder for one cluster's log (see `history_id`) during one boot of one machine. So the
  guards of other clusters are never seen, and no process id from another boot or container is ever read.
- `cluster-URL`, a link that names the history last seen at that URL, by which a worker adopts before it has connected.

NODE, BOOT and URL are digests, which keeps paths short.
"""

import fcntl
import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from secrets import token_hex

import psutil

from ....events.errors import Refused
from ....events.transport.connection import Link
from ....events.transport.urls import redacted
from ...guard.journal import JOURNAL_SUFFIX
from ...guard.messages import GUARD_PROTOCOL

HANDOVER_S = 3.0  # How long a new worker waits for the last one to exit.
_SOCKET_SUFFIX = ".sock"
_START_TIME_FIELD = 19  # Of /proc/PID/stat, counted from the field after the program's name.


def name_is_taken(node: str) -> Refused:
    return Refused(f"A node named {node} is running already. Give this one another, with --name.")


class GuardFolders:
    """All of one node's folders of guards. The link's URL and name tell clusters apart before any is reached."""

    def __init__(self, folder: Path, node: str, link: Link) -> None:
        self._node, self._root = node, folder / "guards" / _digest(node)
        self._link = self._root / ("cluster-" + _digest(f"{redacted(link.url)} {link.keys.cluster}"))

    def last_history(self) -> str | None:
        with suppress(OSError):
            return os.readlink(self._link)
        return None

    def of_history(self, history: str) -> "GuardFolder":
        return GuardFolder(self._root / f"{history}-{_this_boot()}", self._node)

    def settle_on(self, history: str) -> None:
        """Note the cluster's history, and delete the folders of earlier boots and of the history that it replaces.

        Call it only once no other worker has the node's name, as one on another machine may share these folders.
        """
        with suppress(OSError):
            last, ours = self.last_history(), self.of_history(history).path
            for folder in list(self._root.iterdir()):
                if folder != ours and folder.name.rpartition("-")[0] in (last, history):
                    shutil.rmtree(folder, ignore_errors=True)
            if last != history:
                self._link.unlink(missing_ok=True)
                self._link.symlink_to(history)


class GuardFolder:
    """One folder of guards, which only its user can enter, and which one worker at a time holds.

    A guard's *stem* is the path of its files, less their suffixes.
    """

    def __init__(self, path: Path, node: str) -> None:
        self.path, self._node = path, node
        self.was_out_of_reach = False  # Whether this worker failed to look for guards here.
        self._lock: int | None = None  # A descriptor of the folder.
        self._boot_file = path / "boot"

    def claim(self) -> None:
        """Make the folder if it is missing, and lock it. Raises `Refused` if another worker has it."""
        for folder in self.path.parents[2], self.path.parents[1], self.path.parent, self.path:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if self._lock is not None and os.path.samestat(os.fstat(self._lock), self.path.stat()):
            return None
        self.close()
        self._lock, give_up_at = os.open(self.path, os.O_RDONLY), time.monotonic() + HANDOVER_S
        while time.monotonic() < give_up_at:
            with suppress(BlockingIOError):
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)
        self.close()
        raise name_is_taken(self._node)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def boot(self) -> str | None:
        """The `boot` of a join: a random name, which lasts as long as the journals here tell of every command.

        It is None if it can't be stored, or if those journals couldn't be looked for.
        """
        if self.was_out_of_reach:
            return None
        with suppress(OSError):
            self.claim()
            if not (self._boot_file.exists() and self._boot_file.stat().st_size):
                self._boot_file.write_text(token_hex(16))
            return _digest(f"{self._boot_file.read_bytes()!r} {self.path}")
        return None

    def forget_boot(self) -> None:
        """Have the next join make no claim that a command which it didn't find has never begun."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self._boot_file.unlink()

    def new_stem(self) -> str:
        self.claim()
        return f"{self.path}/v{GUARD_PROTOCOL}-{token_hex(8)}"

    def stems(self) -> dict[str, str]:
        """The guards that have files here, each with the version that it speaks."""
        files = (file for file in self.path.iterdir() if file.suffix in (_SOCKET_SUFFIX, JOURNAL_SUFFIX))
        return {str(file.with_suffix("")): file.name.partition("-")[0].removeprefix("v") for file in sorted(files)}

    def listen(self, stem: str) -> socket.socket:
        with _closed_on_error(socket.socket(socket.AF_UNIX)) as listener:
            listener.bind(self._address(stem))
            listener.listen()
        return listener

    def connect(self, stem: str) -> socket.socket | None:
        """A connection to a guard, or None if it has ended."""
        with (
            suppress(ConnectionRefusedError, FileNotFoundError),
            _closed_on_error(socket.socket(socket.AF_UNIX)) as connection,
        ):
            connection.connect(self._address(stem))
            return connection
        return None

    def remove(self, stem: str) -> None:
        for suffix in _SOCKET_SUFFIX, JOURNAL_SUFFIX:
            with suppress(OSError):
                os.unlink(stem + suffix)

    def _address(self, stem: str) -> str:
        """A socket's address is limited to about 100 bytes. On Linux, one through our descriptor is always shorter."""
        folder = f"/proc/self/fd/{self._lock}" if sys.platform == "linux" else self.path
        return f"{folder}/{os.path.basename(stem)}{_SOCKET_SUFFIX}"


@contextmanager
def _closed_on_error(opened: socket.socket) -> Iterator[socket.socket]:
    try:
        yield opened
    except OSError:
        opened.close()
        raise


@cache
def _this_boot() -> str:
    """A name that changes with the machine, with each boot, and with the namespace of process ids."""
    if sys.platform != "linux":
        return _digest(f"{socket.gethostname()} {psutil.Process(1).create_time()}")
    marks = [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    with suppress(OSError):  # A new container can get an old one's namespace number, but its first process is newer.
        marks.append(Path("/proc/1/stat").read_text().rpartition(")")[2].split()[_START_TIME_FIELD])
    return _digest(" ".join(marks))


def _digest(text: str) -> str:
    return sha256(os.fsencode(text)).hexdigest()[:12]
