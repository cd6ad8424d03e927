"""Serving the identity socket, as root."""

import logging
import pwd
import socket
import threading
import time
from contextlib import suppress

import orjson
import redis

from ....events.errors import CohortqError, Refused, Unreachable
from ....events.transport.connection import Link
from ....events.transport.retry import explained
from ....events.transport.urls import parse_url
from ....events.version import VERSION
from ..accounts import password_of
from ..local.home import locked, write_public
from ..local.shared_folder import SharedFolder
from .asking import RESTART_PATIENCE_S, ask_identity, peer_uid
from .enrolment import Enrolment

REFRESH_GROUPS_EVERY_S = 60.0
WAITING_CALLS_OF_USER = 32  # Further connections of that user are closed, and their clients try again.
_PAUSE_AFTER_ERROR_S = 1.0

logger = logging.getLogger("cohortq")


def serve_identities(link: Link, folder: SharedFolder) -> None:
    """See to it that the socket is served for as long as this process lives, and return once it is.

    One process of a machine serves it, and the others wait to take over. Refuses if it is served for another cluster.
    """
    folder.prepare()
    server = IdentityServer(link, folder)
    threading.Thread(target=server.serve, name="cohortq_identity", daemon=True).start()
    with suppress(Unreachable):  # Whoever holds the lock is stalled, or Redis is away. We take over when we can.
        answered = parse_url(ask_identity(folder, RESTART_PATIENCE_S).url).options["password"]
        if answered != password_of(link, "root"):
            server.withdrawn = True
            raise Refused(
                f"Another shared cluster uses {folder.path} on this machine. Set COHORTQ_SHARED for this one."
            )


class IdentityServer:
    """Each user's calls are answered by a thread of that user's own, so a slow or busy one holds up nobody else."""

    def __init__(self, link: Link, folder: SharedFolder) -> None:
        self.withdrawn = False  # Set it to keep a server that still waits for the lock from ever serving.
        self._link, self._folder = link, folder
        self._enrolment = Enrolment(link)
        self._waiting: dict[int, list[socket.socket]] = {}  # By uid, for each user who has a thread.
        self._lock = threading.Lock()

    def serve(self) -> None:
        threading.Thread(target=self._refresh_groups, name="cohortq_groups", daemon=True).start()
        while not self.withdrawn:
            try:
                with locked(self._folder.identity_lock):
                    if not self.withdrawn:
                        self._accept_calls()
            except (OSError, RuntimeError) as error:  # Out of descriptors, threads or disk.
                logger.warning("%s can't be served: %s", self._folder.identity_socket, error)
                time.sleep(_PAUSE_AFTER_ERROR_S)

    def _accept_calls(self) -> None:
        folder = self._folder
        if folder.cluster() != self._link.keys.cluster:
            write_public(folder.name_file, self._link.keys.cluster)
        with socket.socket(socket.AF_UNIX) as listener:
            with folder.short_path() as path:  # The last socket is replaced in one step, as none means "stopped".
                (draft := path / "identity.new").unlink(missing_ok=True)
                listener.bind(str(draft))
                draft.chmod(0o666)
                listener.listen(socket.SOMAXCONN)
                draft.replace(folder.identity_socket)
            while True:
                self._queue(listener.accept()[0])

    def _queue(self, connection: socket.socket) -> None:
        uid = peer_uid(connection)
        with self._lock:
            if uid not in self._waiting:
                threading.Thread(target=self._answer_user, args=[uid], name="cohortq_user", daemon=True).start()
                self._waiting[uid] = []
            if len(self._waiting[uid]) < WAITING_CALLS_OF_USER:
                self._waiting[uid].append(connection)
            else:
                connection.close()

    def _answer_user(self, uid: int) -> None:
        """Answer all of a user's waiting calls with one look-up, until none is left."""
        while True:
            with self._lock:
                if not (connections := self._waiting.pop(uid)):
                    return
                self._waiting[uid] = []
            answer = orjson.dumps(self._answer(uid))
            for connection in connections:
                with connection, suppress(OSError):
                    connection.send(answer, socket.MSG_DONTWAIT)

    def _answer(self, uid: int) -> dict[str, str]:
        try:
            return {"url": self._enrolment.url_of(_name_of(uid)), "version": VERSION}
        except Refused as error:
            return {"refused": str(error)}
        except (CohortqError, redis.RedisError) as error:
            return {"away": str(explained(error, self._link))}
        except Exception:  # This thread must live to answer the user's later calls.
            logger.exception("The user with uid %d could not be identified.", uid)
            return {"refused": "You could not be identified. The log of this machine's worker has the cause."}

    def _refresh_groups(self) -> None:
        while not self.withdrawn:
            time.sleep(REFRESH_GROUPS_EVERY_S)
            with suppress(CohortqError, redis.RedisError, OSError):  # The next look makes up for it.
                self._enrolment.refresh()


def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        raise Refused(f"A shared cluster knows users by name, and uid {uid} has none on this machine.") from None
