"""Reading a job's output from any machine."""

from collections.abc import Callable
from typing import Self

from ...events.connection import Link
from ..questions import PATIENCE_S, Asker
from ..questions import NoAnswer as NodeAway
from .files import Attempt

__all__ = ["Attempt", "NodeAway", "OutputReader", "Write", "stream_output"]

Write = Callable[[bytes], object]


class OutputReader:
    """Remembers how much of each attempt it has passed on. One thread at a time may use it."""

    def __init__(self, link: Link, patience_s: float = PATIENCE_S) -> None:
        self._asker = Asker(link, patience_s)
        self._offsets: dict[Attempt, tuple[int, int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._asker.close()

    def unread(self, node: str, workload: str) -> list[Attempt]:
        """The attempts on a node that have output which `copy` hasn't passed on yet."""
        answer = self._asker.ask(f"node {node}", {"workload": workload})
        sizes = {Attempt(workload, task, number, rank): size for task, number, rank, size in answer.fields["sizes"]}
        return [attempt for attempt, size in sizes.items() if size > sum(self._offsets.get(attempt, ()))]

    def copy(self, node: str, attempt: Attempt, stdout: Write, stderr: Write, *, follow: bool = False) -> None:
        """Pass on what the attempt has written since the last call. With `follow`, go on until it has ended."""
        more = True
        while more:
            at_out, at_err = self._offsets.get(attempt, (0, 0))
            question = {"attempt": list(attempt), "offsets": [at_out, at_err], "follow": follow}
            fields, chunks, _ = self._asker.ask(f"node {node}", question)
            out, err = chunks[: fields["stdout_bytes"]], chunks[fields["stdout_bytes"] :]
            self._offsets[attempt] = at_out + len(out), at_err + len(err)
            for write, chunk in (stdout, out), (stderr, err):
                if chunk:
                    write(chunk)
            more = fields["more"]


def stream_output(link: Link, node: str, attempt: Attempt, stdout: Write, stderr: Write) -> None:
    """Pass on all that an attempt writes, until it ends. Call it once its `task.started` is in the log, or later.

    Raises `NodeAway` if its node stays silent for `PATIENCE_S` while Redis answers.
    """
    with OutputReader(link) as reader:
        reader.copy(node, attempt, stdout, stderr, follow=True)
