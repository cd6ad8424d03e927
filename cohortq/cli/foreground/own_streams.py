"""This process's stdin and terminal, as a job or a command on another machine gets them."""

import fcntl
import os
import re
import signal
import stat
import sys
import termios
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ..requests import RawEvent

if TYPE_CHECKING:
    from ...workers.access.remote_process import RemoteProcess

_USUAL_SIZE = 24, 80
_PROMPTING = re.compile(r"(ba|da|z|k|c|tc|fi)?sh|i?python[0-9.]*|R|julia|node|irb")
_PROMPTING_FLAGS = re.compile(r"-[il]+|--(login|norc|noprofile|interactive)")


def stream_fields(*, terminal: bool) -> RawEvent:
    """The fields of a submission that give the job our streams: on a terminal, or as pipes."""
    return {"terminal": terminal_size()} if terminal else {"stdin": True}


def terminal_size() -> tuple[int, int]:
    """Rows and columns."""
    for descriptor in range(3):
        with suppress(termios.error):
            if all(size := termios.tcgetwinsize(descriptor)):
                return size
    return _USUAL_SIZE


def only_prompts(command: Sequence[str]) -> bool:
    """Whether it is a shell or interpreter with nothing to run, which exits at once if it has no input."""
    name, *arguments = command
    return bool(_PROMPTING.fullmatch(os.path.basename(name)) and all(map(_PROMPTING_FLAGS.fullmatch, arguments)))


def has_unread_input() -> bool:
    """Whether stdin is a pipe or a file with data in it. None of that is read."""
    with suppress(OSError):
        if stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFREG):
            return int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder) != 0
    return False


@contextmanager
def raw_terminal() -> Iterator[None]:
    """If stdin is a terminal, have it pass on each key as it is typed, Ctrl-C too, and echo none."""
    if not os.isatty(0):
        yield
        return
    settings = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)  # What was typed ahead is kept.
    try:
        yield
    finally:
        with suppress(termios.error):  # It has gone.
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def pass_on_resizes(process: "RemoteProcess") -> None:
    signal.signal(signal.SIGWINCH, lambda *_: process.resize(*terminal_size()))
    process.resize(*terminal_size())
