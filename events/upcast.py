"""Brings events that earlier versions logged to today's form, so that the rest of the code knows only that form.

`codec.decode` calls these after it has checked a line. The stored bytes never change. A reader may start in the middle
of a log, where it doesn't know the format, so each function must recognise the old form by itself.
"""

from collections.abc import Callable

_Fields = dict[str, object]


def _cohort_requeued(event: _Fields) -> None:
    if "pardons" in event:  # Format 1.
        event["clears_shields"] = event.pop("pardons")


UPCASTS: dict[str, Callable[[_Fields], None]] = {"cohort.requeued": _cohort_requeued}  # By the event's type.
