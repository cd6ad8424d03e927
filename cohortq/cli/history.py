"""The history that a command reads: an export, or the running cluster's log."""

from ..events.errors import Refused
from ..events.moments import LATEST, When, past_the_end
from ..events.transport.streams import log_head
from ..events.users import local_user
from ..workers.access.history import Export, History, LiveHistory
from .options import given_cluster


def open_history(file: str | None) -> History:
    """Open the export in `file`, or with no file the running cluster's log."""
    if file is None:
        return LiveHistory(given_cluster())
    export = Export(file)
    if not (export.origin_seq() or any(export.events())):
        raise Refused(f"{export.name} holds no events. Make an export with `cohortq events --json`.")
    return export


def reader_of(history: History) -> str:
    """The user whose own jobs a name means."""
    return history.link.user if isinstance(history, LiveHistory) else local_user()


def check_in_log(history: History, when: When) -> None:
    """Refuse a sequence number past the log's end, which would otherwise be taken for the end."""
    if when.seq == LATEST.seq:
        return
    seq = int(when.seq)
    if isinstance(history, LiveHistory):
        last_seq = log_head(history.link).seq
    elif any(history.events(max(0, seq - 1))):
        return
    else:
        last_seq = max((event["seq"] for event in history.events()), default=history.origin_seq())
    if seq > last_seq:
        raise past_the_end(seq, last_seq)
