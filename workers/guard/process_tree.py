"""Finding and signalling a process's descendants."""

import os
import sys
from contextlib import suppress

LEFTOVER_GRACE_S = 2.0  # Between SIGTERM and SIGKILL, for the descendants of a child that has exited by itself.
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become a subreaper: the parent of any descendant whose own parent exits. Only Linux allows that."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int) -> list[int]:
    """The ids of a process's descendants. Only Linux lists them, so elsewhere this is empty."""
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with suppress(OSError), open(f"/proc/{parent}/task/{thread}/children", "rb") as children:
                    found += map(int, children.read().split())
    return found[1:]


def signal_tree(child: int, *signals: int) -> None:
    """Signal all of our descendants, or the child's process group where the system doesn't list those."""
    for pid in descendants(os.getpid()) or [-child]:
        for number in signals:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def signal_group_and_descendants(leader: int, *signals: int) -> None:
    """Signal a process group, and the descendants of its leader that have left it."""
    for pid in -leader, *descendants(leader):
        with suppress(ProcessLookupError, PermissionError):
            if pid < 0 or os.getpgid(pid) != leader:
                for number in signals:
                    os.kill(pid, number)


def signal_named(name: str, number: int) -> bool:
    """Signal those of our descendants whose process has this name, and return whether there was any."""
    found = False
    for pid in descendants(os.getpid()):
        with suppress(OSError), open(f"/proc/{pid}/comm", "rb") as comm:
            if comm.read().strip() == name.encode():
                os.kill(pid, number)
                found = True
    return found
