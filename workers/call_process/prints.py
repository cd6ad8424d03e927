"""Giving each call in a warm process its own output. `guard.shared_output` explains how, and is the other side."""

import os
import select
import sys
from contextlib import suppress

from ..guard.shared_output import GUARD_FD, PIPE_FDS, STEM_FD, STORE_ALL, STORED, stem_record

_SIGNS_OF_OUTPUT = (*PIPE_FDS, GUARD_FD)  # The guard writes to the last before it empties the others.
_UNLESS_OUTPUT_FAILS = suppress(OSError)  # Trouble with its output mustn't fail a call.
_UNLESS_STREAM_IS_BROKEN = suppress(OSError, ValueError, AttributeError)  # A call may have closed or replaced it.


def keep_from_children() -> None:
    for fd in *_SIGNS_OF_OUTPUT, STEM_FD:
        os.set_inheritable(fd, False)


def send_to(stem: str) -> None:
    """Have what is printed from now on go to the output files of this path, less their `.out` and `.err`."""
    with _UNLESS_OUTPUT_FAILS:
        os.pwrite(STEM_FD, stem_record(stem), 0)


def wait_until_stored() -> None:
    """Return once all that was printed is in its files, so that none of it is taken for the next call's."""
    with _UNLESS_STREAM_IS_BROKEN:
        sys.stdout.flush()
        sys.stderr.flush()
    with _UNLESS_OUTPUT_FAILS:
        if select.select(_SIGNS_OF_OUTPUT, (), (), 0)[0]:
            os.write(GUARD_FD, STORE_ALL)
            while os.read(GUARD_FD, 1) not in (STORED, b""):
                pass
