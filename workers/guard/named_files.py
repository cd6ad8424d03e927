"""The files of `--output` and `--error`. A thread opens and writes them, as their file system may be slow or hang."""

import os
import threading
from collections import deque
from contextlib import suppress

from .descriptors import in_background, wake_guard, write_fully
from .messages import NamedFilesSpec
from .spawn import Unstartable

OPEN_WITHIN_S = 30.0
_BACKLOG_BYTES = 1 << 20  # With this much unwritten, the job waits, as it would if it wrote to the files itself.


class NamedFiles:
    """Only the guard's main thread may call it. A write that fails is dropped, and the job goes on."""

    def __init__(self, spec: NamedFilesSpec, umask: int | None, time_s: float | None) -> None:
        """Open the files and make their folders, or raise `Unstartable`. Opening gets no longer than the job would."""
        self.merges_streams = spec["merge"]
        self._paths, self._append = (spec["stdout"], spec["stderr"]), spec["append"]
        self._problem: str | None = None
        self._opening = ""
        self._changed = threading.Condition()
        self._backlog: deque[tuple[str, bytes]] = deque()
        self._backlog_bytes = 0
        self._is_finished = self._is_closed = False
        self.is_written = False  # After `finish`: all is written, and the files are closed, which NFS needs too.
        opened, patience_s = threading.Event(), min(time_s or OPEN_WITHIN_S, OPEN_WITHIN_S)
        own_umask = None if umask is None else os.umask(umask)
        in_background(self._open_and_write, os.getcwd(), opened)
        problem = self._problem if opened.wait(patience_s) else f"its file system gave no answer in {patience_s:g} s."
        if own_umask is not None:
            os.umask(own_umask)
        if problem:
            self.close()
            raise Unstartable(1, f"open {self._opening[:999]} for the job's output: {problem}")

    @property
    def has_room(self) -> bool:
        return self._backlog_bytes < _BACKLOG_BYTES

    def write(self, stream: int, chunk: bytes) -> None:
        """`stream` is 0 for stdout, and 1 for stderr."""
        if chunk and (path := self._paths[stream]):
            with self._changed:
                self._backlog.append((path, chunk))
                self._backlog_bytes += len(chunk)
                self._changed.notify()

    def finish(self) -> None:
        """No more will come."""
        with self._changed:
            self._is_finished = True
            self._changed.notify()

    def close(self) -> str | None:
        """Give up what is unwritten. Returns why some output is missing from the files, if it is."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
            return _missing(self._backlog[0][0], "it took too long to write") if self._backlog else self._problem

    def _open_and_write(self, directory: str, opened: threading.Event) -> None:
        files: dict[str, int] = {}
        try:
            for path in dict.fromkeys(filter(None, self._paths)):
                self._opening = os.path.join(directory, path)
                files[path] = _open(self._opening, self._append)
        except OSError as error:
            self._problem = f"{error.strerror}."
        opened.set()
        while self._write_next(files):
            pass
        for path, file in files.items():
            try:
                os.close(file)
            except OSError as error:
                self._problem = _missing(path, error.strerror)
        self.is_written = True
        wake_guard()

    def _write_next(self, files: dict[str, int]) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._is_finished or self._is_closed)
            if self._is_closed or not self._backlog:
                return False
            path, chunk = self._backlog[0]
        try:
            write_fully(files[path], chunk)
        except OSError as error:
            self._problem = _missing(path, error.strerror)
        with self._changed:
            had_room = self.has_room
            self._backlog.popleft()
            self._backlog_bytes -= len(chunk)
            if self.has_room != had_room:
                wake_guard()
        return True


def _open(path: str, append: bool) -> int:
    """The real path is opened, as one through /proc/self would lead to what only the guard should reach."""
    real_path = os.path.realpath(path) + "/" * path.endswith("/")
    with suppress(FileExistsError):  # Something else has the folder's name, which opening then says.
        os.makedirs(os.path.dirname(real_path.rstrip("/")) or "/", exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | (0 if append else os.O_TRUNC)
    return os.open(real_path, flags, 0o666)


def _missing(path: str, cause: str | None) -> str:
    return f"Some of its output is missing from {path[:500]}: {cause}."
