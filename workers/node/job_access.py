"""How a node's jobs reach their own cluster, as their owner, with no password in their environment."""

import logging
import os
import threading
from hashlib import sha256
from pathlib import Path

import redis

from ...events.errors import CohortqError, Refused
from ...events.transport.connection import Link
from ...events.transport.retry import RETRY_S
from ...events.transport.urls import redacted
from ..access.accounts import is_shared
from ..access.identity.enrolment import Enrolment
from ..access.identity.serving import serve_identities
from ..access.local.home import write_private
from ..access.local.shared_folder import SharedFolder

# For a cluster that has become shared, a password that has changed, or a file that is gone.
LOOK_AT_CLUSTER_EVERY_S = 5.0

logger = logging.getLogger("cohortq.node")


class JobAccess:
    """Gives each job the variable that leads it to the cluster, and keeps in order what that variable names.

    - On a personal cluster, COHORTQ_URL if the worker's URL has no password, and else COHORTQ_URL_FILE, which holds it.
    - On a shared cluster, COHORTQ_SHARED under a root worker, which serves the identity socket there.
    - Under any other worker of a shared cluster, COHORTQ_URL_FILE, which holds the URL of that one user's account.
    """

    def __init__(self, link: Link, folder: Path, node: str) -> None:
        self._link, self._enrolment = link, Enrolment(link)
        self._has_password = link.url != redacted(link.url)
        self._shared_folder = SharedFolder.of_machine() if os.geteuid() == 0 else None
        digest = sha256(f"{node} {redacted(link.url)} {link.keys.cluster}".encode()).hexdigest()[:16]
        self._admins_file, self._owners_file = (folder / "urls" / f"{digest}-{whose}" for whose in ("admin", "owner"))
        self._owner: str | None = None  # The only one whose work comes to a worker that isn't root.
        self._is_open = self._is_serving = self._has_log = False
        self._look_now = threading.Event()

    def open(self) -> None:
        """Call it when Redis answers, before any job starts. Refuses if the identity socket can't be served."""
        if not self._is_open:
            self._look()
            self._is_open = True
            threading.Thread(target=self._keep_looking, name="cohortq_job_access", daemon=True).start()

    def variables(self, owner: str | None) -> dict[str, str]:
        if owner and not self._owner:
            self._owner = owner
            self._look_now.set()  # A job that asks sooner than this is done waits for it.
        if owner and self._shared_folder:
            way = {"COHORTQ_SHARED": str(self._shared_folder.path)}
        elif owner or self._has_password:
            way = {"COHORTQ_URL_FILE": str(self._owners_file if owner else self._admins_file)}
        else:
            way = {"COHORTQ_URL": self._link.url}
        return way | {"COHORTQ_CLUSTER": self._link.keys.cluster}

    def _keep_looking(self) -> None:
        while not self._is_serving:
            # A cluster with no log is about to get its first scheduler, which says whether it is shared.
            self._look_now.wait(LOOK_AT_CLUSTER_EVERY_S if self._has_log else RETRY_S)
            self._look_now.clear()
            try:
                self._look()
            except Refused as error:
                logger.error("Jobs can't reach their cluster. %s Then restart this worker.", error)
                return
            except (CohortqError, redis.RedisError):
                pass  # The node's other threads tell of an outage.

    def _look(self) -> None:
        self._has_log = self._has_log or bool(self._link.call("EXISTS", self._link.keys.log))
        if not is_shared(self._link):
            self._keep(self._admins_file, self._link.url if self._has_password else None)
            return
        self._keep(self._admins_file, None)
        if self._shared_folder:
            serve_identities(self._link, self._shared_folder)
            self._is_serving = True
        elif self._owner:
            self._keep(self._owners_file, self._enrolment.url_of(self._owner))

    def _keep(self, file: Path, url: str | None) -> None:
        """Have a private file hold this URL, or with None be gone."""
        try:
            if url is None:
                file.unlink(missing_ok=True)
            elif not (file.exists() and file.read_text() == url):
                file.parent.mkdir(0o700, exist_ok=True)
                write_private(file, url)
        except OSError:
            pass  # A node whose disk takes no writes cordons itself and says why. The next look tries again.
