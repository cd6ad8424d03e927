"""Where a node keeps its jobs' output."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from heapq import nsmallest
from pathlib import Path
from secrets import token_hex
from typing import Any
from urllib.parse import quote

from ....events.transport.connection import Link
from ...access.output import Attempt
from ...guard.output import STREAMS
from ...guard.stream_files import OLDER, TAIL, StreamReader

OWNER_PREFIX = "user-"
_FILE_SUFFIXES = tuple(stream + part for stream in STREAMS for part in ("", TAIL, OLDER))


def history_id(link: Link) -> str:
    """A random name for this cluster's log. It keeps apart the output of clusters whose workloads have equal ids."""
    key, fresh = link.keys("output", "history"), token_hex(8).encode()
    known: Any = link.redis.get(key) or link.redis.set(key, fresh, nx=True, get=True)
    return quote(known or fresh, safe="")


class OutputFiles:
    """`FOLDER/output/HISTORY/node-NAME/WORKLOAD/INDEX-ATTEMPT-RANK.out` and `.err`.

    An empty stream has no file, and a long one has up to three: see `guard.stream_files`. On a shared cluster,
    `user-OWNER/` comes before `WORKLOAD/`. That folder is its user's, so the worker follows no link inside it.
    """

    def __init__(self, folder: Path, history: str, node: str) -> None:
        self.root = folder / "output" / history / f"node-{quote(node, safe='')[:240]}"
        self.has_owners = False  # Whether a user's folder is known to be here.

    def folder_of(self, owner: str | None) -> str:
        return str(self.root) if owner is None else f"{self.root}/{OWNER_PREFIX}{quote(owner, safe='')}"

    def make_folder_of(self, owner: str, uid: int, gid: int) -> str:
        """Give a user a folder, for their guards to write in. No process of theirs can reach it by its path."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        self.root.chmod(0o700)
        os.makedirs(folder := self.folder_of(owner), 0o700, exist_ok=True)
        os.chown(folder, uid, gid)
        self.has_owners = True
        return folder

    def stem(self, attempt: Attempt, owner: str | None = None) -> str:
        return f"{self.folder_of(owner)}/{int(attempt.workload)}/{attempt.task:d}-{attempt.number:d}-{attempt.rank:d}"

    def sizes(self, workload: str, first_task: int, most_tasks: int, owner: str | None = None) -> dict[Attempt, int]:
        """The bytes that each attempt has written, dropped ones included, for the lowest tasks that have files."""
        by_task: dict[int, dict[str, os.DirEntry[str]]] = {}
        sizes: Counter[Attempt] = Counter()
        path = f"{self.folder_of(owner)}/{int(workload)}"
        with stream_files_in(path) as (_, files):
            for file in files:
                with suppress(ValueError):
                    if (task := int(file.name.partition("-")[0])) >= first_task:
                        by_task.setdefault(task, {})[file.name] = file
            for task in nsmallest(most_tasks, by_task):
                named = by_task[task]
                for name in {name.removesuffix(TAIL).removesuffix(OLDER) for name in named}:
                    with suppress(FileNotFoundError, ValueError):
                        _, number, rank = map(int, name.partition(".")[0].split("-"))
                        if name + TAIL in named or name + OLDER in named:
                            with StreamReader(f"{path}/{name}") as stream:
                                size = stream.size
                        else:
                            size = named[name].stat(follow_symlinks=False).st_size
                        sizes[Attempt(workload, task, number, rank)] += size
        return sizes


@contextmanager
def stream_files_in(path: str) -> Iterator[tuple[int | None, Iterator[os.DirEntry[str]]]]:
    """A descriptor of a workload's folder, and its files of output. It has none if it is missing, or is a link."""
    try:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        yield None, iter(())
        return
    try:
        with os.scandir(folder) as entries:
            files = (file for file in entries if file.is_file(follow_symlinks=False))
            yield folder, (file for file in files if file.name.endswith(_FILE_SUFFIXES))
    finally:
        os.close(folder)
