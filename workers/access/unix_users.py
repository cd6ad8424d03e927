"""Looking up this machine's Unix users."""

import ctypes
import os
import pwd
from contextlib import suppress
from typing import NamedTuple

_MOST_GROUPS = 65_536  # As many as Linux lets a process have.


class UnixAccount(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str


def look_up_account(name: str) -> UnixAccount:
    """Raises `KeyError` if there is none. It lets other threads run while it waits, as `os.getgrouplist` wouldn't."""
    entry = pwd.getpwnam(name)
    gids, count = (ctypes.c_uint * _MOST_GROUPS)(), ctypes.c_int(_MOST_GROUPS)
    ctypes.CDLL(None).getgrouplist(os.fsencode(entry.pw_name), ctypes.c_uint(entry.pw_gid), gids, ctypes.byref(count))
    groups = tuple(sorted(set(gids[: count.value])))
    return UnixAccount(name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell or "/bin/sh")


def sole_user() -> str | None:
    """The only user as whom this worker can run work. None if it is root, which can become anyone."""
    if not (uid := os.geteuid()):
        return None
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)  # A container may run under an id that has no name.
