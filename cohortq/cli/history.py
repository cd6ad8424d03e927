"""The history that a command reads: an export, or the running cluster's log."""

from ..events.errors import Refused
from ..workers.access.history import Export, History, LiveHistory
from .options import given_cluster


def open_history(file: str | None) -> History:
    """An export, or else the running cluster's log."""
    if file is None:
        return LiveHistory(given_cluster())
    export = Export(file)
    if not (export.origin_seq() or any(export.events())):
        raise Refused(f"{export.name} holds no events. Make an export with `cohortq events --json`.")
    return export
