"""The output of a child that runs many calls, each of which has files of its own.

Before a call, the child writes the path of those files where the guard can look it up when output comes. After the
call, it waits until the guard has stored that output. A call that prints nothing thus costs two system calls, makes no
file, and doesn't wake the guard. `call_process.prints` is the child's side.

A call can do anything with the child's descriptors. That must neither block the guard nor have it write elsewhere.
"""

import os
import re
import socket
from binascii import crc32
from contextlib import suppress

from .echo import Echo
from .output import Output

# The child's descriptors, besides its stdout and stderr.
PIPE_FDS = (6, 7)  # The reading ends of those two, only to see whether they are empty.
GUARD_FD = 8  # A socket to the guard.
STEM_FD = 9  # A file that holds the `stem_record` of the running call.

# What goes over the socket.
COPYING = b"c"  # From the guard, before it empties a pipe: "there was output, though you may find none waiting".
STORE_ALL = b"?"  # From the child, after a call that had output.
STORED = b"."  # The guard's answer.

_CHECKSUM_BYTES = 4
_LONGEST_RECORD_BYTES = 8192
_ATTEMPT_PATH = re.compile(r"/{0}/{0}-{0}-{0}\Z".format("[0-9]{1,18}"))  # How each call's path ends.


def stem_record(stem: str) -> bytes:
    """An output path with a checksum. If a thread prints between two calls, the guard may read it half written."""
    path = os.fsencode(stem)
    return crc32(path).to_bytes(_CHECKSUM_BYTES) + path + b"\0"


class SharedOutput(Output):
    def __init__(self, stem: str, cap_bytes: int, scratch_file: str, echo_fd: int | None = None) -> None:
        """`stem` is for what the child prints before its first call. A copy of all output goes to `echo_fd`."""
        self._stem_file = os.open(scratch_file, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(scratch_file)
        os.write(self._stem_file, bytes(_LONGEST_RECORD_BYTES))  # So that the child needs no space on a full disk.
        super().__init__(stem, cap_bytes)
        self._folder = os.path.dirname(os.path.dirname(stem))  # That of all workloads.
        self._socket, theirs = (end.detach() for end in socket.socketpair())
        os.set_blocking(self._socket, False)
        self._said_copying = False
        # Opened anew, as the child could switch a mere copy, and with it our own, to blocking.
        pipes = [os.open(f"/dev/fd/{source}", os.O_RDONLY | os.O_NONBLOCK) for source in self._sources]
        self._open_fds += self._stem_file, self._socket, theirs, *pipes
        self.child_fds |= dict(zip(PIPE_FDS, pipes, strict=True)) | {GUARD_FD: theirs, STEM_FD: self._stem_file}
        self.watched_fds.append(self._socket)
        self._echo = None if echo_fd is None else Echo(echo_fd)
        self._label = b""  # What the child named last.

    def close(self) -> str | None:
        problem = super().close()
        if self._echo:
            self._echo.close()
        return problem

    def _pass_on(self, stream: int, chunk: bytes) -> None:
        if self._echo:
            self._echo.send(stream, self._label, chunk)

    def on_readable(self, fd: int) -> None:
        if fd == self._socket:
            with suppress(BlockingIOError):
                if not os.read(fd, len(STORE_ALL)):
                    self.watched_fds.remove(fd)
            self.drain()
            self._tell_child(STORED)
            self._said_copying = False
            return
        if not self._said_copying:
            self._tell_child(COPYING)
            self._said_copying = True
        self._follow_child()
        self._copy(fd)

    def _tell_child(self, word: bytes) -> None:
        with suppress(OSError):  # It doesn't read its socket, or has shut it.
            os.write(self._socket, word)

    def drain(self) -> None:
        self._follow_child()
        super().drain()

    def _follow_child(self) -> None:
        """Turn to the files of the call that the child has named last."""
        record = os.pread(self._stem_file, _LONGEST_RECORD_BYTES, 0)
        named = os.fsdecode(record[_CHECKSUM_BYTES:].partition(b"\0")[0])
        if not record.startswith(stem_record(named)):
            return
        self._label, attempt = os.fsencode(named), _ATTEMPT_PATH.search(named)
        if attempt and (stem := self._folder + attempt[0]) != self._stem:
            for writer in self._writers.values():
                writer.close()
            self._stem = stem
            self._writers = self._new_writers()
