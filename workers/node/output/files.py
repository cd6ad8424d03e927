"""Where a node keeps its jobs' output, and for how long."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from heapq import nsmallest
from pathlib import Path
from secrets import token_hex
from typing import Any
from urllib.parse import quote

from ....events.transport.connection import Link
from ...access.output import Attempt
from ...guard.output import STREAMS
from ...guard.stream_files import OLDER, TAIL, StreamReader

_FILE_SUFFIXES = tuple(stream + part for stream in STREAMS for part in ("", TAIL, OLDER))
_BLOCK_BYTES = 4096  # The least that a file or folder takes on disk.
_LEAST_ABSENCE_S = 86_400  # Before a node's folder is taken for abandoned: far more than lies between its sweeps.


def history_id(link: Link) -> str:
    """A random name for this cluster's log. It keeps apart the output of clusters whose workloads have equal ids."""
    key, fresh = link.keys("output", "history"), token_hex(8).encode()
    known: Any = link.redis.get(key) or link.redis.set(key, fresh, nx=True, get=True)
    return quote(known or fresh, safe="")


class OutputFiles:
    """`FOLDER/output/HISTORY/node-NAME/WORKLOAD/INDEX-ATTEMPT-RANK.out` and `.err`.

    An empty stream has no file, and a long one has up to three: see `guard.stream_files`.
    """

    def __init__(self, folder: Path, history: str, node: str) -> None:
        self.root = folder / "output" / history / f"node-{quote(node, safe='')[:240]}"

    def stem(self, attempt: Attempt) -> str:
        return f"{self.root}/{int(attempt.workload)}/{attempt.task:d}-{attempt.number:d}-{attempt.rank:d}"

    def sizes(self, workload: str, first_task: int, most_tasks: int) -> dict[Attempt, int]:
        """The bytes that each attempt has written, dropped ones included, for the lowest tasks that have files."""
        by_task: dict[int, set[str]] = {}
        for file in _entries(folder := f"{self.root}/{int(workload)}"):
            if (task := int(file.name.partition("-")[0])) >= first_task:
                by_task.setdefault(task, set()).add(file.name)
        sizes: Counter[Attempt] = Counter()
        for task in nsmallest(most_tasks, by_task):
            names = by_task[task]
            for name in {name.removesuffix(TAIL).removesuffix(OLDER) for name in names}:
                with suppress(FileNotFoundError):
                    attempt = Attempt(workload, *map(int, name.partition(".")[0].split("-")))
                    if name + TAIL in names or name + OLDER in names:
                        with StreamReader(f"{folder}/{name}") as stream:
                            sizes[attempt] += stream.size
                    else:
                        sizes[attempt] += os.path.getsize(f"{folder}/{name}")
        return sizes

    def sweep(self, keep_s: float, keep_bytes: int, running: Container[str]) -> None:
        """Delete what is too old, and then the oldest minutes until the rest fits. Running attempts keep theirs.

        It takes two passes, as there can be too many files to sort in memory.
        """
        self._remove_abandoned(max(keep_s, _LEAST_ABSENCE_S))
        bytes_by_minute: Counter[float] = Counter()
        for _, written_at, size in self._finished_files(running):
            bytes_by_minute[written_at // 60] += size
        last_minute, excess_bytes = -1.0, bytes_by_minute.total() - keep_bytes
        for minute, size in sorted(bytes_by_minute.items()):
            last_minute = minute
            if size >= excess_bytes:
                break
            excess_bytes -= size
        expired_at = time.time() - keep_s
        for path, written_at, size in self._finished_files(running):
            if surplus := written_at // 60 == last_minute and excess_bytes > 0:
                excess_bytes -= size
            if surplus or written_at // 60 < last_minute or written_at < expired_at:
                with suppress(OSError):
                    os.unlink(path)
                    os.rmdir(os.path.dirname(path))  # Fails unless that was its last file.

    def _remove_abandoned(self, absent_s: float) -> None:
        """Delete the output of nodes that no longer exist. A live node touches its own folder at each sweep."""
        with suppress(FileNotFoundError):
            os.utime(self.root)
        for history in _entries(self.root.parent.parent):
            for node in _entries(history.path):
                with suppress(OSError):
                    if node.name.startswith("node-") and node.stat().st_mtime < time.time() - absent_s:
                        shutil.rmtree(node.path)
                        os.rmdir(history.path)  # Fails unless that was its last node.

    def _finished_files(self, running: Container[str]) -> Iterator[tuple[str, float, int]]:
        """The path, time and size of each file that is no longer written, this node's in other clusters included."""
        for history in _entries(self.root.parent.parent):
            for workload in _entries(f"{history.path}/{self.root.name}"):
                for file in _entries(workload.path):
                    with suppress(FileNotFoundError):
                        if os.path.splitext(file.path)[0] not in running:
                            yield file.path, file.stat().st_mtime, file.stat().st_size + _BLOCK_BYTES


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        yield from (entry for entry in entries if entry.name.endswith(_FILE_SUFFIXES) or entry.is_dir())
