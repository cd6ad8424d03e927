"""The files that keep one stream of a task's output: its start and its end, within a cap.

The start is in `PATH`, as it was written. Once that is full, the stream goes on in `PATH-tail`, which begins with its
offset in the stream. Each time the tail is full, it replaces `PATH-older`, and a new one is begun. So the latest output
is always there to be followed, and a reader can tell from the offsets how much was dropped.
"""

import errno
import os
import stat
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

TAIL, OLDER = "-tail", "-older"
DISK_RESERVE_BYTES = 1 << 30  # Or a tenth of the disk, if that is less. With less free, each file is kept small,
_LAST_PART = 1 / 8  # and with less than this share of the reserve, nothing is written.
_SMALL_FILE_BYTES = 64 << 10
_OFFSET_BYTES = 8
_READ_NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # The last, in case it is a named pipe.
OVER_SHARE = "over-share"  # While a user's folder has a file of this name, each of their files is kept small too.


def disk_room(folder: str) -> tuple[int, int]:
    """The bytes that are free on a folder's disk, and how many of them output is to leave free."""
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize, min(DISK_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 10)


class StreamWriter:
    """Stores one stream. It makes no file until there is output, and on a full disk it drops output and goes on."""

    def __init__(self, path: str, cap_bytes: int) -> None:
        self.problem: str | None = None  # Why output was lost, other than to the cap.
        self._path, self._cap_bytes = path, cap_bytes
        self._offset = 0  # How much the task has written, kept or not.
        self._file: int | None = None
        self._file_offset = 0  # Where the open file begins. It is 0 only for the first.
        self._is_short_of_room = False  # When the disk was last looked at.
        self._look_again_at = 0  # An offset.
        if os.access(path, os.F_OK):  # A failover that lost writes can issue a workload's id twice.
            for suffix in "", TAIL, OLDER:
                with suppress(FileNotFoundError):
                    os.unlink(path + suffix)

    def write(self, chunk: bytes) -> None:
        try:
            self._look_at_disk()
            while chunk:
                if self._file is None or self._room() <= 0:
                    self._file = self._begin_file()
                written = os.write(self._file, chunk[: self._room()])
                self._offset, chunk = self._offset + written, chunk[written:]
        except OSError as error:
            self.problem = f"Some of its output was lost: {error.strerror}."
            self._offset += len(chunk)
            self._look_again_at = 0
            self.close()  # What comes after the gap needs a file of its own.

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None

    def _room(self) -> int:
        most = self._cap_bytes // (4 if self._file_offset else 2)
        return (min(most, _SMALL_FILE_BYTES) if self._is_short_of_room else most) - (self._offset - self._file_offset)

    def _look_at_disk(self) -> None:
        if self._offset < self._look_again_at:
            return
        if not os.access(folder := os.path.dirname(self._path), os.F_OK):
            os.makedirs(folder, 0o700, exist_ok=True)
        free_bytes, reserve_bytes = disk_room(folder)
        self._is_short_of_room = free_bytes < reserve_bytes or os.access(f"{folder}/../{OVER_SHARE}", os.F_OK)
        if free_bytes < reserve_bytes * _LAST_PART:
            raise OSError(0, "The node's disk is almost full")
        self._look_again_at = self._offset + _SMALL_FILE_BYTES

    def _begin_file(self) -> int:
        self.close()
        self._file_offset = self._offset
        if not self._offset:
            return os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        with suppress(FileNotFoundError):
            os.replace(self._path + TAIL, self._path + OLDER)
        self._file = os.open(self._path + TAIL, os.O_WRONLY | os.O_CREAT, 0o600)  # Set, so that a failure closes it.
        os.write(self._file, self._offset.to_bytes(_OFFSET_BYTES))
        return self._file


class _Part(NamedTuple):
    begins_at: int
    ends_at: int
    file: int
    header_bytes: int


class StreamReader:
    """A stream as it is at the moment of entering. Its task may go on writing meanwhile.

    Root reads users' files with it, so it takes neither a link nor anyone else's file for one of the stream's.
    """

    def __init__(self, path: str) -> None:
        self.size = 0  # With what was dropped.
        self._path, self._files = path, ExitStack()
        self._parts: list[_Part] = []

    def __enter__(self) -> Self:
        path, name = os.path.split(self._path)
        with ExitStack() as files, suppress(FileNotFoundError):
            files.callback(os.close, folder := os.open(path, _READ_NO_LINK | os.O_DIRECTORY))
            for suffix in TAIL, OLDER, "":  # Newest first: a file is complete once a newer one exists.
                with suppress(FileNotFoundError):
                    files.callback(os.close, file := os.open(name + suffix, _READ_NO_LINK, dir_fd=folder))
                    found, header_bytes = os.fstat(file), _OFFSET_BYTES if suffix else 0
                    if not stat.S_ISREG(found.st_mode) or found.st_uid != os.fstat(folder).st_uid:
                        raise OSError(errno.EPERM, "The job didn't write this file", name + suffix)
                    if (size := found.st_size - header_bytes) > 0:
                        begins_at = int.from_bytes(os.pread(file, header_bytes, 0))
                        self._parts.append(_Part(begins_at, begins_at + size, file, header_bytes))
            self._files = files.pop_all()
        self._parts.sort()
        self.size = self._parts[-1].ends_at if self._parts else 0
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def start_of_last_lines(self, count: int) -> int:
        """The offset from which this many lines are left, as `tail -n` counts them. It reads little more than those."""
        if not count:
            return self.size
        for begins_at, ends_at, file, header_bytes in reversed(self._parts):
            end = min(ends_at, self.size - 1)  # A newline at the very end starts no line.
            while end > begins_at:
                start = max(begins_at, end - _SMALL_FILE_BYTES)
                block = os.pread(file, end - start, header_bytes + start - begins_at)
                if (found := block.count(b"\n")) >= count:
                    return start + len(block.rsplit(b"\n", count)[0]) + 1
                count, end = count - found, start
        return 0

    def read(self, offset: int, most_bytes: int) -> tuple[bytes, int]:
        """What follows an offset, and the offset to go on from. A line of ours stands for whatever was dropped."""
        read = b""
        for begins_at, ends_at, file, header_bytes in self._parts:
            if offset < ends_at and most_bytes:
                if offset < begins_at:
                    read += f"\n[cohortq: {begins_at - offset:,} bytes of output were dropped here]\n".encode()
                    offset = begins_at
                chunk = os.pread(file, min(most_bytes, ends_at - offset), header_bytes + offset - begins_at)
                read, offset, most_bytes = read + chunk, offset + len(chunk), most_bytes - len(chunk)
        return read, offset
