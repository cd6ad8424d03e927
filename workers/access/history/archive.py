"""The archive's files: compressed segments of the log, and snapshots."""

import os
import socket
import tempfile
from pathlib import Path
from secrets import token_hex
from time import monotonic

from ....events.codec import Position
from ....events.errors import DamagedLog
from ....events.transport.connection import Link
from ..file_transfer import fetch
from ..local.home import data_folder
from ..rpc import RPC_TIMEOUT_S, NoAnswer
from .catalog import ArchiveFile

HOLDER_PATIENCE_S = RPC_TIMEOUT_S


class DamagedArchive(DamagedLog):
    """A file of the archive is missing or damaged."""


ARCHIVE_FAULTS = DamagedArchive, NoAnswer  # The second means that the projector that holds the file doesn't serve it.


def archive_folder(link: Link) -> Path:
    return Path(os.environ.get("COHORTQ_ARCHIVE") or data_folder() / "archive").expanduser() / link.keys.cluster


class ArchiveReader:
    """Reads the archive's files from this machine's disk, or else from the projector that holds them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._silences: dict[str, tuple[float, str]] = {}  # By holder: when to ask it again, and what to say till then.

    def read(self, archive_file: ArchiveFile) -> bytes:
        """Raises one of `ARCHIVE_FAULTS` if the file can't be had."""
        try:
            data = (archive_folder(self._link) / archive_file.file).read_bytes()
        except OSError:
            data = self._fetch(archive_file)
        if len(data) != archive_file.size_bytes:
            sizes = f"it has {len(data):,} bytes, and was written with {archive_file.size_bytes:,}"
            raise DamagedArchive(f"The archive's file {archive_file.file} is damaged: {sizes}.")
        return data

    def _fetch(self, archive_file: ArchiveFile) -> bytes:
        """A holder that didn't answer is left alone for as long as it was waited for, as it may have many files."""
        name, holder = archive_file.file, archive_file.holder
        ask_again_at, silence = self._silences.get(holder, (0.0, ""))
        if monotonic() < ask_again_at:
            raise NoAnswer(silence)
        began = monotonic()
        try:
            return b"".join(fetch(self._link, holder, name, patience_s=HOLDER_PATIENCE_S))
        except FileNotFoundError:
            raise DamagedArchive(f"The archive's file {name} is missing from {holder}.") from None
        except NoAnswer as error:
            self._silences[holder] = monotonic() + (monotonic() - began), str(error)
            raise


class Archive:
    """The files that one projector writes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # The name under which the files are served is kept with them, so that it survives a move to another machine.
        self._holder_file = folder / "holder"
        try:
            self.holder = self._holder_file.read_text()
        except OSError:
            self.holder = f"the projector on {socket.gethostname()} (archive {token_hex(4)})"

    def write(self, log_id: str, last: Position, time: float, suffix: str, data: bytes) -> ArchiveFile:
        """Write the file that covers the log up to `last`. It is safely on disk when this returns."""
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self._holder_file.exists():
            write_durably(self._holder_file, self.holder.encode())
        name = f"{log_id}-{last.seq:012}-{last.crc:08x}{suffix}"
        write_durably(self.folder / name, data)
        return ArchiveFile(name, self._holder_file.read_text(), len(data), last.seq, time)

    def remove_before(self, log_id: str, seq: int) -> None:
        """Delete the files that end before this event, even those that a crash or a failover left unlisted."""
        for path in self.folder.glob(f"{log_id}-*"):
            if path.name < f"{log_id}-{seq:012}":
                path.unlink(missing_ok=True)


def write_durably(path: Path, data: bytes) -> None:
    """Create or replace a file that only its owner can read. After a crash it is either whole or as it was."""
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
