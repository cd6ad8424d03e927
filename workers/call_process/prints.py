"""Giving each call in a warm process its own output. `guard.shared_output` explains how, and is the other side."""

import os
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

from ..guard.shared_output import GUARD_FD, PIPE_FDS, STEM_FD, STORE_ALL, STORED, stem_record

_SIGNS_OF_OUTPUT = (*PIPE_FDS, GUARD_FD)  # The guard writes to the last before it empties the others.
_UNLESS_OUTPUT_FAILS = suppress(OSError)  # Trouble with its output mustn't fail a call.
_UNLESS_STREAM_IS_BROKEN = suppress(OSError, ValueError, AttributeError)  # A call may have closed or replaced it.

_signs = select.poll()


def set_up() -> None:
    """Watch the descriptors that the guard gave us, and keep them from child processes."""
    for fd in _SIGNS_OF_OUTPUT:
        _signs.register(fd, select.POLLIN)
    for fd in *_SIGNS_OF_OUTPUT, STEM_FD:
        os.set_inheritable(fd, False)


def send_to(stem: str) -> None:
    """Have what is printed from now on go to the output files of this path, less their `.out` and `.err`.

    It also labels that output for the node. An actor gives a label that is no such path, and so keeps its files.
    """
    with _UNLESS_OUTPUT_FAILS:
        os.pwrite(STEM_FD, stem_record(stem), 0)


def wait_until_stored() -> None:
    """Return once all that was printed is in its files, so that none of it is taken for the next call's."""
    with _UNLESS_STREAM_IS_BROKEN:
        sys.stdout.flush()
        sys.stderr.flush()
    if _signs.poll(0):
        with _UNLESS_OUTPUT_FAILS:
            os.write(GUARD_FD, STORE_ALL)
            while os.read(GUARD_FD, 1) not in (STORED, b""):
                pass


class OverlappingCallers:
    """Labels the output of calls that overlap, by the thread or the asyncio task that writes to `sys.stdout` or `err`.

    Output that passes those by, as a child process's does, counts as that of the call which last began or wrote.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Hold it to call `wait_until_stored`.
        self._own: ContextVar[str | None] = ContextVar("label", default=None)
        self._latest = ""
        for stream in sys.stdout, sys.stderr:
            with _UNLESS_STREAM_IS_BROKEN:
                vars(stream)["write"] = partial(self._write, stream.write)
                os.register_at_fork(after_in_child=partial(vars(stream).pop, "write", None))

    def begin(self, label: str) -> None:
        """This thread or task now runs the call with this label."""
        self._own.set(label)
        with self.lock:
            self._turn_to(label)

    def _write(self, write: Callable[[str], int], text: str) -> int:
        with self.lock:
            self._turn_to(self._own.get() or self._latest)
            return write(text)

    def _turn_to(self, label: str) -> None:
        if label != self._latest:
            self._latest = label
            wait_until_stored()
            send_to(label)
