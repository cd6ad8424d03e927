"""Copying a child's stdout and stderr to their files."""

import os
import select

from .named_files import NamedFiles
from .stream_files import StreamWriter

STREAMS = (".out", ".err")
_CHUNK_BYTES = 64 << 10
_CHUNKS_IN_PIPE = 16  # A child can enlarge its pipe to 1 MiB.


class Output:
    """The pipes of a child's stdout and stderr, and the files that they are copied to.

    If the child wrote to the files itself, it could pass the cap, or wipe one with `echo > /dev/stderr`.
    """

    def __init__(self, stem: str, cap_bytes: int) -> None:
        self._stem, self._cap_bytes = stem, cap_bytes
        self.named_files: NamedFiles | None = None
        (out, out_sink), (err, err_sink) = os.pipe(), os.pipe()
        self._sources = out, err
        self._open_fds = [out, out_sink, err, err_sink]
        self.child_fds = {1: out_sink, 2: err_sink}  # By the child's numbers.
        self.watched_fds = [out, err]
        for source in self._sources:
            os.set_blocking(source, False)
        self._writers = self._new_writers()

    def copy_to(self, files: NamedFiles) -> None:
        """Copy to these files too. Call it before the child starts."""
        self.named_files = files
        if files.merges_streams:
            self.child_fds[2] = self.child_fds[1]

    def fds_to_watch(self) -> list[int]:
        return [] if self.named_files and not self.named_files.has_room else self.watched_fds

    def on_readable(self, fd: int) -> None:
        self._copy(fd)

    def close(self) -> str | None:
        """Copy what is left. Returns why some output was lost, if it was."""
        self.drain()
        problem = self.named_files.close() if self.named_files else None
        if problem:  # The record of a job that succeeds shows no reason.
            self._writers[self._sources[1]].write(f"[cohortq: {problem}]\n".encode(errors="replace"))
        for writer in self._writers.values():
            writer.close()
            problem = problem or writer.problem
        for fd in self._open_fds:
            os.close(fd)
        return problem

    def _new_writers(self) -> dict[int, StreamWriter]:
        (out, err), (out_suffix, err_suffix) = self._sources, STREAMS
        return {
            out: StreamWriter(self._stem + out_suffix, self._cap_bytes),
            err: StreamWriter(self._stem + err_suffix, self._cap_bytes),
        }

    def drain(self) -> None:
        """Copy what the pipes hold now. It ends even if something goes on writing."""
        readable, _, _ = select.select(self._sources, (), (), 0)
        for source in readable:
            for _chunk in range(_CHUNKS_IN_PIPE):
                if not self._copy(source):
                    break

    def _copy(self, source: int) -> bool:
        """Copy one chunk, and return whether there was any."""
        try:
            chunk = os.read(source, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        self._writers[source].write(chunk)
        self._pass_on(self._sources.index(source), chunk)
        return True

    def _pass_on(self, stream: int, chunk: bytes) -> None:
        if self.named_files:
            self.named_files.write(stream, chunk)
