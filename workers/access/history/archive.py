"""The archive's files: compressed segments of the log, and snapshots."""

import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from ....events.codec import Position
from ....events.errors import DamagedLog
from ....events.transport.connection import Link
from ..file_transfer import fetch
from ..local.home import data_folder
from .catalog import ArchiveFile


def archive_folder(link: Link) -> Path:
    return Path(os.environ.get("COHORTQ_ARCHIVE") or data_folder() / "archive").expanduser() / link.keys.cluster


def read_archive_file(link: Link, archive_file: ArchiveFile) -> bytes:
    """From this machine's disk if it is there, and else from the projector that holds it."""
    with suppress(FileNotFoundError, PermissionError):
        return (archive_folder(link) / archive_file.file).read_bytes()
    try:
        return b"".join(fetch(link, archive_file.holder, archive_file.file))
    except FileNotFoundError:
        raise DamagedLog(f"The archive's file {archive_file.file} is missing from {archive_file.holder}.") from None


class Archive:
    """The files that one projector writes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._holder_file = folder / "holder"  # So that the files are found after a move, or under a new host name.
        try:
            self.holder = self._holder_file.read_text()
        except OSError:
            self.holder = f"the projector on {socket.gethostname()} (archive {token_hex(4)})"

    def write(self, log_id: str, last: Position, time: float, suffix: str, data: bytes) -> ArchiveFile:
        """The file is safely on disk when this returns."""
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self._holder_file.exists():
            write_durably(self._holder_file, self.holder.encode())
        name = f"{log_id}-{last.seq:012}-{last.crc:08x}{suffix}"
        write_durably(self.folder / name, data)
        return ArchiveFile(name, self._holder_file.read_text(), len(data), last.seq, time)

    def remove_before(self, log_id: str, seq: int) -> None:
        """Also removes what a crash or a failover left unlisted."""
        for path in self.folder.glob(f"{log_id}-*"):
            if path.name < f"{log_id}-{seq:012}":
                path.unlink(missing_ok=True)


def write_durably(path: Path, data: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(".draft", path.name, path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
