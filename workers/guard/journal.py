"""A guard's journal: the file from which a later worker learns which commands began here, and how they ended.

Each line is JSON. The worker appends `{"began": …}` before it asks the guard for a command, and the guard appends
`{"exit": …}` when that command has ended. The worker empties the file once Redis has every exit in it. Nothing is
synced to disk, as no job outlasts a reboot.
"""

import errno
import json
import os
from typing import Any

JOURNAL_SUFFIX = ".jsonl"


def open_journal(stem: str) -> int:
    return os.open(stem + JOURNAL_SUFFIX, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def append_line(journal: int, entry: bytes) -> None:
    """Append the whole entry, or leave the file as it was and raise `OSError`."""
    if (written := os.write(journal, entry + b"\n")) <= len(entry):
        os.ftruncate(journal, os.fstat(journal).st_size - written)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def read_journal(stem: str) -> list[dict[str, Any]]:
    """One entry for each command, with `began`, and with `exit` if it has ended. Damage raises `ValueError`."""
    try:
        with open(stem + JOURNAL_SUFFIX, "rb") as file:
            *lines, _being_written = file.read().split(b"\n")
    except FileNotFoundError:
        return []
    commands: list[dict[str, Any]] = []
    for line in lines:
        match entry := json.loads(line):
            case {"began": dict(), "guard": int()}:
                commands.append(entry)
            case {"exit": dict()} if commands:
                commands[-1] |= entry
            case _:
                raise ValueError(f"{line[:80]!r} is no entry of a journal")
    return commands
