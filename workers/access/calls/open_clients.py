"""Lets a call process wait for the clients that a call has opened, without importing any of their code."""

import os
from collections.abc import Callable

# One for each open client. It returns once all that the client was asked to send is in Redis.
flushes: list[Callable[[], object]] = []

os.register_at_fork(after_in_child=flushes.clear)  # A fork has none of the threads that send.


def flush_all() -> None:
    for flush in flushes.copy():
        flush()
