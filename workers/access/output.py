"""Reading a job's output from any machine."""

from collections.abc import Callable
from typing import NamedTuple, Self

from ...events.transport.connection import Link
from .rpc import CHUNK_BYTES, RPC_TIMEOUT_S, RpcClient
from .rpc import NoAnswer as NodeAway

__all__ = ["Attempt", "NodeAway", "OutputReader"]

TASKS_IN_ANSWER = 20_000

Write = Callable[[bytes], object]


class Attempt(NamedTuple):
    """One run of one task, or one rank of it."""

    workload: str
    task: int = 0  # Its index.
    number: int = 1
    rank: int = 0


class OutputReader:
    """Remembers how much of each attempt it has passed on. One thread at a time may use it."""

    def __init__(self, link: Link, patience_s: float = RPC_TIMEOUT_S) -> None:
        self._asker = RpcClient(link, patience_s)
        self._offsets: dict[Attempt, tuple[int, int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._asker.close()

    def unread(self, node: str, workload: str, only_task: int | None = None) -> list[Attempt]:
        """The attempts on a node that have output which `copy` hasn't passed on yet."""
        sizes: dict[Attempt, int] = {}
        first, most = (0, TASKS_IN_ANSWER) if only_task is None else (only_task, 1)
        while True:
            answer = self._asker.ask(f"node {node}", {"workload": workload, "first_task": first, "most_tasks": most})
            page = {Attempt(workload, *numbers): size for *numbers, size in answer.fields["sizes"]}
            sizes |= page
            if len(page) < most or only_task is not None:
                break
            first = max(page).task + 1
        news = (attempt for attempt, size in sizes.items() if size > sum(self._offsets.get(attempt, ())))
        return [attempt for attempt in news if only_task in (None, attempt.task)]

    def copy(self, node: str, attempt: Attempt, stdout: Write, stderr: Write, *, follow: bool = False) -> None:
        """Pass on what the attempt has written since the last call. With `follow`, go on until it has ended.

        Follow an attempt only once its `task.started` is in the log. Raises `NodeAway` if its node stays silent.
        """
        more = True
        while more:
            at_out, at_err = self._offsets.get(attempt, (0, 0))
            out, err, more = self._read(node, attempt, [at_out, at_err], follow)
            self._offsets[attempt] = at_out + len(out), at_err + len(err)
            for write, chunk in (stdout, out), (stderr, err):
                if chunk:
                    write(chunk)

    def tail(self, node: str, attempt: Attempt, size_bytes: int) -> tuple[bytes, bytes]:
        """The end of the attempt's stdout and of its stderr, up to a chunk of each."""
        return self._read(node, attempt, [-min(size_bytes, CHUNK_BYTES)] * 2, follow=False)[:2]

    def _read(self, node: str, attempt: Attempt, offsets: list[int], follow: bool) -> tuple[bytes, bytes, bool]:
        question = {"attempt": list(attempt), "offsets": offsets, "follow": follow}
        fields, chunks, _ = self._asker.ask(f"node {node}", question)
        return chunks[: fields["stdout_bytes"]], chunks[fields["stdout_bytes"] :], fields["more"]
