"""The files of large values on this machine. Only processes that run as the values' owner use this module.

A user has one private folder, with a folder inside it for each *source*: a client, or the keeper of a node. The
processes that use a source's folder hold a shared lock on it, so one that nobody has locked was left by a kill.

A file is a list of buffers: their count, their sizes, and then each of them, aligned. Nothing is synced to the disk,
as no value outlasts its source.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import stat
import struct
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, BinaryIO

from ....events.errors import CohortqError
from .references import NotStored, ValueFile

if TYPE_CHECKING:
    from pathlib import Path

    from blake3 import blake3

PLACE_VARIABLE = "COHORTQ_VALUES"
KEEPER_VARIABLE = "COHORTQ_KEEPER"  # The source in whose folder a call process leaves its files.
UNFINISHED_PREFIX = "unfinished-"  # Starts the name of a file that is needed only while its maker has it locked.
CLEANER_NAME = "cohortq-value-cleaner"  # In the command line of the process that `Folder.remove_after_us` starts.
ABANDONED_S = 60.0  # An unlocked folder is spared this long, as a keeper locks its own only once it has started.

_ALIGNMENT = 64  # What vector instructions want.
_HASHING_THREADS, _WORTH_THREADS_BYTES = 4, 4 << 20
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Or Linux refuses to map a file that is larger than its memory.
_CLEAN = """import fcntl, os, sys
fcntl.flock(folder := os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_EX)
import shutil
if os.path.samestat(os.fstat(folder), os.stat(sys.argv[1])):
    shutil.rmtree(sys.argv[1], ignore_errors=True)"""

Buffer = Sequence[bytes | memoryview]  # The pieces that make it up.


def place_of_values() -> str:
    """Where the users' folders are. Unlike /tmp, /var/tmp is on a disk, and unlike a home folder, on a local one."""
    return os.path.abspath(os.environ.get(PLACE_VARIABLE) or "/var/tmp")


def users_folder(place: str) -> Path:
    """This user's folder. If someone else has taken its name, it gets a suffix."""
    from pathlib import Path  # Like the other late imports here, it would slow the start of every call process.

    usual = Path(place, f"cohortq-values-{os.geteuid()}")
    os.makedirs(place, exist_ok=True)
    with suppress(FileExistsError):
        usual.mkdir(0o700)
    if _is_private(usual):
        return usual
    while not (others := sorted(filter(_is_private, usual.parent.glob(f"{usual.name}-*")))):
        (spare := usual.with_name(f"{usual.name}-{os.urandom(8).hex()}")).mkdir(0o700)
        if not _is_private(spare):
            spare.rmdir()
            raise PermissionError(f"{place} can't hold a private folder")
    return others[0]


def _is_private(path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def new_source(kind: str) -> str:
    return f"{kind}-{os.urandom(8).hex()}"


def wake_up_address(keeper: str) -> str:
    """An abstract Unix socket of the node worker. Any datagram to it has that keeper started."""
    return f"\0cohortq-{keeper}"


class Folder:
    """One source's folder. It is made if need be, and locked until it is closed or this process ends."""

    def __init__(self, source: str, place: str) -> None:
        self.source, self.path = source, users_folder(place) / source
        while True:
            self.path.mkdir(0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                self._lock = os.open(self.path, os.O_RDONLY)
                fcntl.flock(self._lock, fcntl.LOCK_SH)
                if self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._lock)):
                    return
                os.close(self._lock)  # It was removed while we waited for the lock.

    def remove_after_us(self) -> None:
        """Start a small process that removes the folder once nobody has it locked, even if they were killed."""
        import subprocess

        in_background = "sh", "-c", 'trap "" TERM; "$@" &', "sh"  # So it is no child that our program must wait for.
        argv = [*in_background, sys.executable, "-ISc", _CLEAN, str(self.path), CLEANER_NAME]
        nowhere = subprocess.DEVNULL
        subprocess.run(argv, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True)

    def write(self, digest: str, content: list[bytes | memoryview], node: str = "") -> ValueFile:
        name, size_bytes = f"{digest}.{os.urandom(8).hex()}", sum(map(len, content))
        with self.new_file(name) as file:
            if sys.platform == "linux":  # Taking the space in one piece makes the write a third quicker.
                os.posix_fallocate(file.fileno(), 0, size_bytes)
            file.writelines(content)
        return ValueFile(name, size_bytes, self.source, node)

    def find(self, file: ValueFile) -> list[memoryview] | None:
        """The buffers of a file, if it is on this machine: at its source, or as a copy of ours."""
        for path in self.path.parent / file.source / file.name, self.path_of_copy(file):
            with suppress(FileNotFoundError), open(path, "rb", buffering=0) as found:
                return map_buffers(found)
        return None

    @contextmanager
    def new_file(self, name: str | None) -> Iterator[BinaryIO]:
        """A file that gets its name once the block has ended well. Otherwise, or with no name, it is removed."""
        unfinished = self.path / f"{UNFINISHED_PREFIX}{os.urandom(8).hex()}"
        try:
            with open(unfinished, "x+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if not name:
                    unfinished.unlink()
                yield file
                if name:
                    file.flush()
                    unfinished.rename(self.path / name)
                fcntl.flock(file, fcntl.LOCK_UN)
        except BaseException:
            unfinished.unlink(missing_ok=True)
            raise

    @contextmanager
    def locked_for(self, file: ValueFile) -> Iterator[None]:
        """Keep the other processes of this machine from fetching the file meanwhile."""
        with open(path := self.path / (UNFINISHED_PREFIX + file.name.replace(".", "-")), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def path_of_copy(self, file: ValueFile) -> Path:
        return self.path / f"{file.name}@{file.source}"

    def close_if_unused(self) -> bool:
        """Remove the folder if it is empty, and no other process has it locked."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.path.rmdir()
        except OSError:
            fcntl.flock(self._lock, fcntl.LOCK_SH)
            return False
        os.close(self._lock)
        return True

    def close(self) -> None:
        """Remove the folder with its files. What is mapped stays readable."""
        _remove(self.path)
        os.close(self._lock)


def remove_abandoned(users: Path) -> None:
    """Remove the folders whose cleaners were killed too, as when the machine lost power."""
    for path in users.iterdir():
        remove_if_unlocked(path, ABANDONED_S)


def remove_if_unlocked(path: Path, spared_s: float) -> None:
    """Remove a file or a folder, unless it is locked, or was changed within `spared_s`."""
    with suppress(OSError):
        lock = os.open(path, os.O_RDONLY)
        try:
            if time.time() - os.fstat(lock).st_mtime > spared_s:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (_remove if path.is_dir() else os.unlink)(path)
        finally:
            os.close(lock)


def _remove(folder: Path) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def storing(size_bytes: int, place: str, where: str) -> Iterator[None]:
    """Explain an error of the disk."""
    try:
        yield
    except OSError as error:
        if isinstance(error, CohortqError):
            raise
        raise NotStored(
            f"A value of {size_bytes:,} bytes can't be stored {where}, in {place}: {error.strerror or error}. "
            f"Make room there, or name another folder with {PLACE_VARIABLE}."
        ) from None


def laid_out(buffers: Sequence[Buffer]) -> list[bytes | memoryview]:
    """The pieces of the file that holds these buffers. None of them is copied."""
    sizes = [sum(map(len, buffer)) for buffer in buffers]
    content: list[bytes | memoryview] = [header := struct.pack(f"<{1 + len(sizes)}Q", len(sizes), *sizes)]
    for size_before, buffer in zip([len(header), *sizes], buffers, strict=False):
        content += bytes(-size_before % _ALIGNMENT), *buffer
    return content


def new_hasher(threads: int = 1) -> blake3:
    """Equal digests are taken for equal values, and a program's data may come from anyone, so it resists collisions."""
    from blake3 import blake3

    return blake3(max_threads=threads)


def digest_of(content: Buffer) -> str:
    hasher = new_hasher(_HASHING_THREADS if max(map(len, content)) >= _WORTH_THREADS_BYTES else 1)
    for piece in content:
        hasher.update(piece)
    return hasher.hexdigest()


def map_buffers(file: BinaryIO) -> list[memoryview]:
    """A file's buffers, mapped copy-on-write. They can be changed, which neither the file nor another reader sees."""
    whole = _map(file.fileno())
    [count] = struct.unpack_from("<Q", whole)
    buffers, end = [], 8 * (1 + count)
    for size in struct.unpack_from(f"<{count}Q", whole, 8):
        start = end + -end % _ALIGNMENT
        buffers.append(whole[start : (end := start + size)])
    return buffers


def _map(fd: int) -> memoryview:
    """Python's own `mmap` keeps a descriptor open, so a process couldn't hold more than a thousand arrays."""
    import ctypes

    libc, size = _libc(), os.fstat(fd).st_size
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE, fd, 0)
    if address == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


@cache
def _libc() -> Any:
    from ctypes import CDLL, c_int, c_long, c_size_t, c_ssize_t, c_void_p

    libc = CDLL(None, use_errno=True)
    libc.mmap.argtypes, libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_long), c_ssize_t
    libc.munmap.argtypes = c_void_p, c_size_t
    return libc
