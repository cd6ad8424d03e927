"""The warden: the parent of a guard that runs as a job's owner. It stays root, so that user can't signal it.

A user can kill or pause their guard, which would free a job from its limits. The warden only waits for that, and then
kills the guard and everything below it.
"""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

from .process_tree import adopt_orphans, signal_tree

_KILL_AGAIN_S = 0.005


def fork_under_warden(guards_fds: Iterable[int]) -> None:
    """Return in a child, which goes on as the guard. This process becomes its warden, and closes `guards_fds`.

    The warden keeps the worker's socket open, so the worker hears of the guard's end only once nothing is left.
    """
    adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the worker ignored it, there would be nothing to wait for.
    if not (guard := os.fork()):
        return
    try:
        for fd in 2, *guards_fds:
            os.close(fd)
        os.waitpid(guard, os.WUNTRACED | os.WCONTINUED)
        _kill_all(guard)
    finally:
        os._exit(0)


def _kill_all(guard: int) -> None:
    with suppress(ChildProcessError):  # It says that no process is left.
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            signal_tree(guard, signal.SIGKILL)
            time.sleep(_KILL_AGAIN_S)
