"""Reading a job's output from any machine."""

from collections.abc import Callable, Sequence
from operator import ge
from typing import NamedTuple, Self

from ...events.errors import Refused
from ...events.transport.connection import Link
from .rpc import CHUNK_BYTES, RPC_TIMEOUT_S, RpcClient, RpcRequest, RpcResponse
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


class _Chunks(NamedTuple):
    """The next of an attempt's stdout and stderr. A line in them says where the node has dropped any."""

    out: bytes
    err: bytes
    offsets: Sequence[int]  # Where to go on in each.
    sizes: Sequence[int]  # How much each has had so far.
    running: bool  # Whether more may come. Only a follower is told.


class OutputReader:
    """Remembers how much of each attempt it has passed on. One thread at a time may use it.

    It reads the jobs of one `owner`, as their submissions name it, and raises `Refused` if the link's user may not.
    """

    def __init__(self, link: Link, patience_s: float = RPC_TIMEOUT_S, *, owner: str | None = None) -> None:
        self._client, self._owner = RpcClient(link, patience_s), owner
        self._offsets: dict[Attempt, Sequence[int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def unread(self, node: str, workload: str, only_task: int | None = None) -> list[Attempt]:
        """The attempts on a node that have output which `copy` hasn't passed on yet."""
        sizes: dict[Attempt, int] = {}
        first, most = (0, TASKS_IN_ANSWER) if only_task is None else (only_task, 1)
        while True:
            answer = self._ask(node, {"workload": workload, "first_task": first, "most_tasks": most})
            page = {Attempt(workload, *numbers): size for *numbers, size in answer.fields["sizes"]}
            sizes |= page
            if len(page) < most or only_task is not None:
                break
            first = max(page).task + 1
        unread = (attempt for attempt, size in sizes.items() if size > sum(self._offsets.get(attempt, ())))
        return [attempt for attempt in unread if only_task in (None, attempt.task)]

    def copy(
        self,
        node: str,
        attempt: Attempt,
        stdout: Write,
        stderr: Write,
        *,
        follow: bool = False,
        last_lines: int | None = None,
    ) -> None:
        """Pass on what the attempt has written since the last call. With `follow`, go on until it has ended.

        With `last_lines`, begin that many lines before the present end of each stream. The node finds that place.
        Follow an attempt only once its `task.started` is in the log. Raises `NodeAway` if its node stays silent.
        """
        sizes: Sequence[int] | None = None
        while True:
            chunks = self._read(node, attempt, self._offsets.get(attempt, (0, 0)), follow, last_lines)
            self._offsets[attempt], last_lines = chunks.offsets, None
            for write, chunk in (stdout, chunks.out), (stderr, chunks.err):
                if chunk:
                    write(chunk)
            if follow or sizes is None:  # Otherwise stop at the first sizes, as a job can write faster than we read.
                sizes = chunks.sizes
            if not chunks.running and all(map(ge, chunks.offsets, sizes)):
                return

    def tail(self, node: str, attempt: Attempt, size_bytes: int) -> tuple[bytes, bytes]:
        """The end of the attempt's stdout and of its stderr, up to a chunk of each."""
        return self._read(node, attempt, [-min(size_bytes, CHUNK_BYTES)] * 2, follow=False)[:2]

    def _read(
        self, node: str, attempt: Attempt, offsets: Sequence[int], follow: bool, last_lines: int | None = None
    ) -> _Chunks:
        question = {"attempt": list(attempt), "offsets": list(offsets), "follow": follow, "last_lines": last_lines}
        fields, data, _ = self._ask(node, question)
        split = fields["stdout_bytes"]
        return _Chunks(data[:split], data[split:], fields["offsets"], fields["sizes"], fields["running"])

    def _ask(self, node: str, question: RpcRequest) -> RpcResponse:
        answer = self._client.ask(f"node {node}", question | {"owner": self._owner})
        if "refused" in answer.fields:
            raise Refused(answer.fields["refused"])
        return answer
