"""Noticing the processes that a call has left running. The node then ends them, together with the warm process."""

import os
from contextlib import suppress

from ..access.values.folders import CLEANER_NAME

_LIST_BYTES = 4096
_CLEANERS = b"from multiprocessing.resource_tracker import main", CLEANER_NAME.encode()  # In their command lines.


class Leftovers:
    """A leftover is a child of this process, or of its guard, which adopts each descendant whose parent has exited."""

    def __init__(self, guard: int | None = None) -> None:
        """`guard` is the process that adopts orphans, if that is not the leader of our session."""
        guard = guard or os.getsid(0)
        self._guards_children = -1
        with suppress(OSError):  # Only Linux lists them.
            self._guards_children = os.open(f"/proc/{guard}/task/{guard}/children", os.O_RDONLY)
        self._at_start = self._list_guards_children()

    def exist(self) -> bool:
        """This takes two system calls, unless there are other processes to look at."""
        if _has_children() and not all(map(_is_harmless, _list_own_children())):
            return True
        listed = self._list_guards_children()
        return listed != self._at_start and not all(map(_is_harmless, {*listed.split()} - {*self._at_start.split()}))

    def _list_guards_children(self) -> bytes:
        try:
            return os.pread(self._guards_children, _LIST_BYTES, 0)
        except OSError:
            return b""


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _list_own_children() -> list[bytes]:
    pids = []
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/children", "rb") as children:
                pids += children.read().split()
    return pids


def _is_harmless(pid: bytes) -> bool:
    """Whether it has exited, or only waits to clean up after this process."""
    with suppress(OSError), open(b"/proc/%s/stat" % pid, "rb") as stat, open(b"/proc/%s/cmdline" % pid, "rb") as argv:
        state = stat.read().rpartition(b") ")[2][:1]
        return state in b"ZX" or any(map(argv.read().__contains__, _CLEANERS))
    return True
