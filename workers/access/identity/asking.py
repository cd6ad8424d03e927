"""Asking the identity socket for one's own URL."""

import socket
import struct
import sys
import time
from typing import NamedTuple

import orjson

from ....events.errors import Refused, Unreachable
from ..local.shared_folder import SharedFolder

RESTART_PATIENCE_S = 10.0  # For how long a command waits for a socket whose server has gone.
ANSWER_PATIENCE_S = 20
_QUIET_S = 1.0  # A wait that is shorter than this goes unmentioned.
_PAUSE_S = 0.05


class Identity(NamedTuple):
    url: str
    version: str  # Of the cohortq that answered.


def peer_uid(connection: socket.socket) -> int:
    """The user at the other end of a Unix socket, as the kernel tells it."""
    credentials = struct.Struct("iII")
    _pid, uid, _gid = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return int(uid)


def ask_identity(folder: SharedFolder, patience_s: float = 0) -> Identity:
    """This process's own URL. For up to `patience_s`, it waits out a restart of the socket's server or of Redis."""
    began_at, has_told = time.monotonic(), False
    while True:
        try:
            return _ask_once(folder)
        except Unreachable:
            waited_s = time.monotonic() - began_at
            if waited_s >= patience_s:
                raise
        if waited_s > _QUIET_S and not has_told:
            has_told = True
            print(f"The shared cluster doesn't answer. Waiting up to {patience_s:g} s for it.", file=sys.stderr)
        time.sleep(_PAUSE_S)


def _ask_once(folder: SharedFolder) -> Identity:
    try:
        with socket.socket(socket.AF_UNIX) as connection, folder.short_path() as path:
            # Only a blocking connect waits its turn at a busy socket, and only this option bounds that wait.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", ANSWER_PATIENCE_S, 0))
            connection.connect(str(path / folder.identity_socket.name))
            if (server := peer_uid(connection)) != 0:
                raise Refused(f"{folder.identity_socket} is served by uid {server} and not by root, so it isn't used.")
            connection.settimeout(ANSWER_PATIENCE_S)
            with connection.makefile("rb") as stream:
                answer = orjson.loads(stream.read())
    except PermissionError:
        raise Refused(
            f"You may not reach {folder.identity_socket}. Ask root to let all users enter its folder."
        ) from None
    except (OSError, orjson.JSONDecodeError):
        raise Unreachable(
            f"The shared cluster of this machine ({folder.path}) is down. Root starts it with `cohortq up --shared`, "
            "or by starting this machine's node worker. Any jobs, output and history are kept."
        ) from None
    if "refused" in answer:
        raise Refused(answer["refused"])
    if "away" in answer:
        raise Unreachable(answer["away"])
    return Identity(answer["url"], answer["version"])
