"""Giving each call in a warm process its own output, with no file made for a call that prints nothing.

The process writes to a spare pair of files. They are linked in as a call's output once it has printed, or has run for
long enough that someone may be following it, and the next call then gets a new pair.
"""

import os
import sys
from contextlib import suppress

SUFFIXES = {1: ".out", 2: ".err"}


def link_output(temp_stem: str, output: str) -> bool:
    """Returns whether both files are linked. A process that is only starting has made none."""
    for suffix in SUFFIXES.values():
        with suppress(OSError):  # It may be linked already, and a full disk mustn't fail a call.
            os.makedirs(os.path.dirname(output), 0o700, exist_ok=True)
            os.link(temp_stem + suffix, output + suffix)
    return all(os.path.exists(output + suffix) for suffix in SUFFIXES.values())


def discard(temp_stem: str) -> None:
    for suffix in SUFFIXES.values():
        with suppress(OSError):
            os.unlink(temp_stem + suffix)


def hand_over(temp_stem: str, output: str) -> None:
    """In the process itself, after a call."""
    with suppress(OSError, ValueError, AttributeError):  # A call may have closed or replaced either stream.
        sys.stdout.flush()
        sys.stderr.flush()
    with suppress(OSError):
        if any(status.st_size or status.st_nlink != 1 for status in map(os.fstat, SUFFIXES)):
            link_output(temp_stem, output)
            discard(temp_stem)
            write_to(temp_stem)


def write_to(temp_stem: str) -> None:
    with suppress(OSError):
        os.makedirs(os.path.dirname(temp_stem), 0o700, exist_ok=True)
        for descriptor, suffix in SUFFIXES.items():
            fresh = os.open(temp_stem + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(fresh, descriptor)
            os.close(fresh)
