"""How long a node keeps output, and how its users share the room for that."""

import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

from ...guard.stream_files import OVER_SHARE, disk_room
from .files import OWNER_PREFIX, OutputFiles, stream_files_in

SWEEP_EVERY_S = 300.0
_SWEEP_AGAIN_S = 10.0  # While a user is over their share, so that this ends soon after its cause.
_MOST_TIME_SWEEPING = 0.1  # However fast the disk fills.
_GROWTH_BETWEEN_SWEEPS = 0.1  # Of the room for output.
_BLOCK_BYTES = 4096  # The least that a file or folder takes on disk.
_LEAST_ABSENCE_S = 86_400  # Before a node's folder is taken for abandoned: far more than lies between its sweeps.
_NO_OWNER = ""


class _StoredFile(NamedTuple):
    owners_folder: str  # Its name, or `_NO_OWNER`.
    workloads_folder: str  # Its path,
    descriptor: int | None  # and a descriptor of it, which is open until the next folder's files come.
    name: str
    written_at: float
    size: int
    is_running: bool


class _Surplus:
    """Picks the files of a user's oldest minutes, until the rest fits."""

    def __init__(self, bytes_by_minute: Counter[float], keep_bytes: float) -> None:
        self._last_minute, self._excess_bytes = -1.0, bytes_by_minute.total() - keep_bytes
        for minute, size in sorted(bytes_by_minute.items()):
            self._last_minute = minute
            if size >= self._excess_bytes:
                break
            self._excess_bytes -= size

    def takes(self, file: _StoredFile) -> bool:
        if (minute := file.written_at // 60) == self._last_minute and self._excess_bytes > 0:
            self._excess_bytes -= file.size
            return True
        return minute < self._last_minute


class OutputRetention:
    def __init__(self, files: OutputFiles, keep_s: float, keep_bytes: int) -> None:
        self._files, self._keep_s, self._keep_bytes = files, keep_s, keep_bytes
        self._due_at = self._not_before = self._due_at_free_bytes = -inf

    def is_due(self) -> bool:
        """Whether it is time to sweep. Where users share the disk, that is also whenever it has filled further."""
        if (now := time.monotonic()) >= self._due_at:
            return True
        if not self._files.has_owners or now < self._not_before:
            return False
        return disk_room(str(self._files.root))[0] < self._due_at_free_bytes

    def sweep(self, running: Container[str]) -> None:
        """Delete what is too old, and then the oldest of those who have most, until the rest fits.

        Running attempts, given by their stems, keep theirs. It takes two passes, as there can be too many files to sort
        in memory.
        """
        began_at = time.monotonic()
        self._due_at, self._due_at_free_bytes = began_at + SWEEP_EVERY_S, inf
        self._remove_abandoned(max(self._keep_s, _LEAST_ABSENCE_S))
        owners_folders = [each.name for each in _folders_in(self._files.root) if each.name.startswith(OWNER_PREFIX)]
        self._files.has_owners |= bool(owners_folders)
        finished: defaultdict[str, Counter[float]] = defaultdict(Counter, {name: Counter() for name in owners_folders})
        running_bytes: Counter[str] = Counter()
        for file in self._stored_files(running):
            if file.is_running:
                running_bytes[file.owners_folder] += file.size
            else:
                finished[file.owners_folder][file.written_at // 60] += file.size
        share_bytes = _even_share([by_minute.total() for by_minute in finished.values()], self._keep_bytes)
        surpluses = {}
        for folder, by_minute in finished.items():
            most_bytes = inf
            if folder in owners_folders:
                most_bytes = self._share_of_disk(by_minute.total() + running_bytes[folder])
                self._mark(folder, is_over_share=running_bytes[folder] > min(self._keep_bytes, most_bytes))
            surpluses[folder] = _Surplus(by_minute, max(0, min(share_bytes, most_bytes - running_bytes[folder])))
        self._delete(surpluses, running)
        self._not_before = began_at + (time.monotonic() - began_at) / _MOST_TIME_SWEEPING
        if self._files.has_owners:
            free_bytes, _ = disk_room(str(self._files.root))
            self._due_at_free_bytes = free_bytes - min(self._keep_bytes, free_bytes) * _GROWTH_BETWEEN_SWEEPS

    def _share_of_disk(self, held_bytes: int) -> float:
        """The most that a user may hold: as much as they leave free above the disk's reserve, or else that reserve."""
        free_bytes, reserve_bytes = disk_room(str(self._files.root))
        return max((held_bytes + free_bytes - reserve_bytes) / 2, reserve_bytes)

    def _mark(self, owners_folder: str, *, is_over_share: bool) -> None:
        """Tell a user's guards whether to keep their files small."""
        mark = self._files.root / owners_folder / OVER_SHARE
        with suppress(OSError):
            if is_over_share:
                self._due_at = time.monotonic() + _SWEEP_AGAIN_S
                mark.touch(exist_ok=False)  # Which follows no link.
            else:
                mark.unlink()

    def _delete(self, surpluses: dict[str, _Surplus], running: Container[str]) -> None:
        expired_at = time.time() - self._keep_s
        for file in self._stored_files(running):
            surplus = surpluses.get(file.owners_folder)
            if not file.is_running and ((surplus and surplus.takes(file)) or file.written_at < expired_at):
                with suppress(OSError):
                    os.unlink(file.name, dir_fd=file.descriptor)
                    os.rmdir(file.workloads_folder)  # Fails unless that was its last file.

    def _remove_abandoned(self, absent_s: float) -> None:
        """Delete the output of nodes that no longer exist. A live node touches its own folder at each sweep."""
        with suppress(FileNotFoundError):
            os.utime(self._files.root)
        for history in _folders_in(self._files.root.parent.parent):
            for node in _folders_in(history.path):
                with suppress(OSError):
                    if node.name.startswith("node-") and node.stat().st_mtime < time.time() - absent_s:
                        shutil.rmtree(node.path)
                        os.rmdir(history.path)  # Fails unless that was its last node.

    def _stored_files(self, running: Container[str]) -> Iterator[_StoredFile]:
        for owners_folder, path in self._workloads_folders():
            with stream_files_in(path) as (descriptor, files):
                for file in files:
                    with suppress(FileNotFoundError):
                        found = file.stat(follow_symlinks=False)
                        size, runs = found.st_size + _BLOCK_BYTES, f"{path}/{file.name.partition('.')[0]}" in running
                        yield _StoredFile(owners_folder, path, descriptor, file.name, found.st_mtime, size, runs)

    def _workloads_folders(self) -> Iterator[tuple[str, str]]:
        """The name of each one's owner's folder, and its own path. This node's in other clusters are included."""
        for history in _folders_in(self._files.root.parent.parent):
            for folder in _folders_in(f"{history.path}/{self._files.root.name}"):
                if folder.name.startswith(OWNER_PREFIX):
                    yield from ((folder.name, workload.path) for workload in _folders_in(folder.path))
                else:
                    yield _NO_OWNER, folder.path


def _even_share(sizes: list[int], room: int) -> float:
    """The largest size such that, with all that are above it cut down to it, they fit in the room together."""
    for taken, size in enumerate(sorted(sizes)):
        if size > (share := room / (len(sizes) - taken)):
            return share
        room -= size
    return inf


def _folders_in(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        yield from (entry for entry in entries if entry.is_dir(follow_symlinks=False))
