"""Doing work that changes a state, such as a forecast, in a fork, whose copy of the state costs almost nothing."""

import gc
import os
import signal
from collections.abc import Callable


def start_in_fork(work: Callable[[], bytes], limit_s: float) -> Callable[[], bytes]:
    """Start some work in a fork, and return a function that waits for its result. That is empty if it failed."""
    from_fork, to_parent = (open(end, mode) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True))  # noqa: SIM115
    with to_parent:
        if not (pid := os.fork()):
            try:
                signal.setitimer(signal.ITIMER_REAL, limit_s)  # This ends it, once its asker has stopped waiting.
                gc.disable()  # A collection would touch every object, and so copy all of the state.
                to_parent.write(work())
                to_parent.flush()
                os._exit(0)
            finally:
                os._exit(1)

    def result() -> bytes:
        with from_fork:
            data = from_fork.read()
        return data if os.waitpid(pid, 0)[1] == 0 else b""

    return result
