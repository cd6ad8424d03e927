"""Showing what calls and actors print, in the process that called them."""

import sys
from contextlib import suppress
from contextvars import Context, copy_context
from typing import TextIO


def current_cell() -> Context | None:
    """In a notebook, what says which cell is running: its kernel keeps that in a context variable."""
    return copy_context() if "ipykernel" in sys.modules else None


def show_print(stream: int, text: bytes, cell: Context | None) -> None:
    """Write what a call wrote to its stdout (0) or its stderr (1).

    Our own stdout may be data that another program reads. So it is used only where it is a terminal or a notebook.
    """
    with suppress(OSError, ValueError, AttributeError):  # It is closed, or there is none.
        sink = sys.stdout if stream == 0 and _is_read_by_person(sys.stdout) else sys.stderr
        (Context() if cell is None else cell).run(_write, sink, text.decode(errors="replace"))


def _is_read_by_person(stream: TextIO) -> bool:
    return type(stream).__module__.startswith("ipykernel.") or stream.isatty()


def _write(sink: TextIO, text: str) -> None:
    encoding = getattr(sink, "encoding", None) or "utf-8"
    sink.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sink.flush()
