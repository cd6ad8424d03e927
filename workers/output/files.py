"""Where a node keeps its jobs' output, and for how long."""

import os
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple
from urllib.parse import quote

from ...events.connection import Link

STREAMS = (".out", ".err")
_BLOCK_BYTES = 4096  # The least that a file or folder takes on disk.


class Attempt(NamedTuple):
    """One run of one task, or one rank of it."""

    workload: str
    task: int = 0  # Its index.
    number: int = 1
    rank: int = 0


def history_id(link: Link) -> str:
    """Sets this cluster's files apart from those of others, whose workloads have the same ids."""
    key, fresh = link.keys("output", "history"), token_hex(8).encode()
    known: Any = link.redis.get(key) or link.redis.set(key, fresh, nx=True, get=True)
    return quote(known or fresh, safe="")


class OutputFiles:
    """`FOLDER/output/HISTORY/node-NAME/WORKLOAD/INDEX-ATTEMPT-RANK.out` and `.err`. An empty stream needs no file."""

    def __init__(self, folder: Path, history: str, node: str) -> None:
        self.root = folder / "output" / history / f"node-{quote(node, safe='')[:240]}"

    def stem(self, attempt: Attempt) -> str:
        return f"{self.root}/{int(attempt.workload)}/{attempt.task:d}-{attempt.number:d}-{attempt.rank:d}"

    def sizes(self, workload: str) -> dict[Attempt, int]:
        """The bytes that each attempt has written, if it has a file."""
        sizes: dict[Attempt, int] = {}
        for file, status in _files(self.root / str(int(workload))):
            attempt = Attempt(workload, *map(int, file.partition(".")[0].split("-")))
            sizes[attempt] = sizes.get(attempt, 0) + status.st_size
        return sizes

    def sweep(self, keep_s: float, keep_bytes: int, running: Container[str]) -> None:
        """Delete the files that are too old, and then the oldest until the rest fit. Running attempts keep theirs.

        This node's files from other histories count too, as nothing else would ever delete them.
        """
        files = []
        for folder in self.root.parent.parent.glob(f"*/{self.root.name}/*"):
            files += [(status.st_mtime, status.st_size, f"{folder}/{name}") for name, status in _files(folder)]
        left_bytes, oldest = sum(size + _BLOCK_BYTES for _, size, _ in files), time.time() - keep_s
        for written_at, size, path in sorted(files):
            if written_at >= oldest and left_bytes <= keep_bytes:
                break
            if path.rpartition(".")[0] not in running:
                left_bytes -= size + _BLOCK_BYTES
                with suppress(OSError):
                    os.unlink(path)
                    os.rmdir(os.path.dirname(path))  # Fails unless that was its last file.


def _files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(STREAMS):
                with suppress(FileNotFoundError):
                    yield entry.name, entry.stat()
