"""The folder of a local cluster, and the locks that say who runs it."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from ....events.errors import Refused
from ....events.transport.keys import Keys
from .shared_folder import SharedFolder

_LONGEST_SOCKET_PATH_BYTES = 100


def cluster_name(usual: str | None = None) -> str:
    return Keys(os.environ.get("COHORTQ_CLUSTER") or usual or "default").cluster


def data_folder() -> Path:
    """COHORTQ_HOME, where this machine keeps its files. It may not exist yet."""
    usual = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/share"
    folder = os.environ.get("COHORTQ_HOME") or Path(os.environ.get("XDG_DATA_HOME") or usual, "cohortq")
    return Path(folder).expanduser().resolve()


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Lock a file. The lock lasts until this process, and any that inherits the descriptor, closes it or dies."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        os.close(descriptor)


def write_private(path: Path, text: str) -> None:
    """Replace a file atomically with one that only its owner can read."""
    _replace(path, text, 0o600)


def write_public(path: Path, text: str) -> None:
    """Replace a file atomically with one that everyone can read, whatever the umask."""
    _replace(path, text, 0o644)


def _replace(path: Path, text: str, mode: int) -> None:
    draft = path.with_name(path.name + ".new")
    draft.touch(0o600)
    draft.write_text(text)
    draft.chmod(mode)
    draft.replace(path)


class Home:
    """The folder of one local cluster, and the files in it. The `root` of a shared one is its COHORTQ_SHARED."""

    def __init__(self, root: Path, cluster: str, *, shared: bool = False) -> None:
        self.root = root
        self.shared = SharedFolder(root) if shared else None
        self.kind = "shared" if shared else "local"  # What messages call the cluster.
        self.cluster = cluster
        self.folder = folder = root / "local" / cluster
        self.supervisor_lock = folder / "supervisor.lock"
        self.server_lock = folder / "server.lock"  # The server holds it, even after its supervisor is killed.
        self.pid_file = folder / "supervisor.pid"
        self.log_file = folder / "supervisor.log"
        self.server_log_file = folder / "server.log"
        self.settings_file = folder / "settings.json"
        self.version_file = folder / "version"  # The version of the supervisor that runs.
        self.url_file = folder / "url"
        self.password_file = folder / "password"
        self.transient_mark = folder / "transient"  # While it exists, an idle cluster stops by itself.
        self.used_mark = folder / "used"

    @classmethod
    def of_user(cls) -> "Home":
        return cls(data_folder(), cluster_name())

    @classmethod
    def in_shared(cls, folder: SharedFolder) -> "Home":
        return cls(folder.path, cluster_name(folder.cluster()), shared=True)

    @contextmanager
    def starting_or_stopping(self, *, wait: bool = True) -> Iterator[int]:
        """Hold the lock that lets one process at a time start or stop the cluster. Yields its descriptor."""
        try:
            for folder in (self.root, self.folder.parent, self.folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.chmod(0o700)
        except OSError as error:
            raise Refused(f"The local cluster can't use {self.root}: {error.strerror}. Set COHORTQ_HOME.") from None
        with locked(self.folder / "start.lock", wait=wait) as lock:
            yield lock

    def _is_supervised(self) -> bool:
        try:
            with self.supervisor_lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        except PermissionError:
            raise Refused(f"The local cluster in {self.root} is another user's. Set COHORTQ_URL to use it.") from None
        return False

    def address(self) -> str | None:
        """The server's URL, with its password if it has one, or None unless the cluster is up."""
        try:
            return self.url_file.read_text() if self._is_supervised() else None
        except FileNotFoundError:
            return None

    def running_version(self) -> str | None:
        """The version of cohortq that a cluster which is up runs. None for the first release, which doesn't say."""
        try:
            return self.version_file.read_text()
        except FileNotFoundError:
            return None

    def mark_used(self) -> None:
        """Put off an idle cluster's stop, as a command is about to use it."""
        self.used_mark.touch(0o600)

    def server_url(self, *, listens: bool) -> str:
        """The URL of the server's socket. One that other users or machines can reach has a password."""
        credentials = f":{quote(self.password(), safe='')}@" if listens or self.shared else ""
        return f"unix://{credentials}{quote(str(self.socket_path()))}"

    def password(self) -> str:
        """The server's password, which is made when it is first needed."""
        if not self.password_file.exists():
            write_private(self.password_file, os.urandom(24).hex())
        return self.password_file.read_text().strip()

    def socket_path(self) -> Path:
        """The server's socket: in the cluster's folder, or in a private one under /tmp if that path is too long.

        A shared cluster's is where every user can reach it.
        """
        path = self.shared.server_socket if self.shared else self.folder / "redis.sock"
        if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH_BYTES:
            return path
        if self.shared:
            raise Refused(f"{self.root} is too long a path for a socket. Shorten COHORTQ_SHARED.")
        short = Path(f"/tmp/cohortq-{os.getuid()}")
        short.mkdir(0o700, exist_ok=True)
        if (found := short.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
            raise Refused(f"{self.root} is too long for a socket, and {short} isn't private. Shorten COHORTQ_HOME.")
        return short / f"{sha256(os.fsencode(path)).hexdigest()[:24]}.sock"
