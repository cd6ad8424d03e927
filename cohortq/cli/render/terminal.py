"""Printing results to stdout and notices to stderr, with control characters escaped, and handling signals."""

import io
import os
import re
import signal
import stat
import sys
from typing import Any

import click
import orjson

from ...events.errors import CohortqError

READER_GONE = 128 + signal.SIGPIPE  # The exit code.

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Unwritable(CohortqError):
    """Output can't be written, as on a full disk."""

    def __init__(self, error: OSError) -> None:
        super().__init__(f"The output can't be written: {error.strerror}.")
        self.unwanted = isinstance(error, BrokenPipeError)  # Its reader has gone, as `head` does.


class _Stdout(io.FileIO):
    def write(self, chunk: Any) -> int:
        try:
            return super().write(chunk)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())  # Or the flush at exit would fail too.
            raise Unwritable(error) from None


def guard_stdout() -> None:
    """Replace stdout with one whose failed writes raise `Unwritable`. If stdout is closed, every write fails."""
    raw = _Stdout(sys.stdout.fileno() if sys.stdout else os.open(os.devnull, os.O_RDONLY), "w", closefd=False)
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), errors="backslashreplace", line_buffering=True)


def exit_with_reader() -> None:
    """From now on, exit as soon as stdout's reader has gone. A follower may have nothing to write for hours."""
    import select
    import threading

    def await_hang_up() -> None:
        poller = select.poll()
        poller.register(descriptor, 0)  # Errors and hang-ups are reported unasked.
        poller.poll()
        os._exit(READER_GONE)

    descriptor = sys.stdout.fileno()
    if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
        threading.Thread(target=await_hang_up, daemon=True).start()


def on_stop_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def inert(text: str) -> str:
    """The text with its control characters spelt out, but for line feeds and tabs."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def job_label(workload_id: str, name: str | None, index: int | None = None) -> str:
    task = "" if index is None else f"[{index}]"
    return f"{name}{task} (job {workload_id})" if name else f"Job {workload_id}{task}"


def say(text: str) -> None:
    click.echo(inert(text))


def notice(text: str) -> None:
    click.echo(inert(text), err=True)


def say_json(value: object) -> None:
    click.echo(orjson.dumps(value))
