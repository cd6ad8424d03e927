"""Copying between descriptors in threads, which may block for as long as the other side likes."""

import os
import select
import signal
import threading
from collections.abc import Callable


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a thread that doesn't keep the process from exiting."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def wake_guard() -> None:
    """Have the guard's main loop take another turn, as it does when a child exits."""
    os.kill(os.getpid(), signal.SIGCHLD)


def await_ready(events: dict[int, int], timeout_s: float | None = None) -> dict[int, int]:
    """Wait until some descriptors have the `select.POLL…` events given for them, and return what each of those has."""
    poller = select.poll()
    for descriptor, wanted in events.items():
        poller.register(descriptor, wanted)
    return dict(poller.poll(None if timeout_s is None else timeout_s * 1000))


def write_fully(descriptor: int, chunk: bytes) -> None:
    """Write all of it, even to a descriptor that is set not to block."""
    left = memoryview(chunk)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            await_ready({descriptor: select.POLLOUT})
