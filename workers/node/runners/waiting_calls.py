"""The calls to an actor that wait on its node for their inputs, and the later calls of the same clients.

The node looks for the inputs in Redis until they are there. Only a call's client knows that one never will be, as it
alone hears of cancellations and of the last retry. It says so with `access.calls.inputs.last_word`.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ...access.calls.inputs import INPUTS_MARK, ResultName, named_inputs, split_inputs, with_inputs
from ...access.calls.wire import Call
from ...access.presence import asking_for_clients, clients_present
from .inputs import Results, fetch_results, with_results
from .protocol import Host

_LOOK_EVERY_S = 0.1
CALLS_IN_LOOK = 256  # Of each client's, so that the node never has the inputs of a whole backlog in memory.
_LOOKS_WHILE_ABSENT = 300  # A client that is away for so many has gone, and isn't just connecting again.


class Taken(NamedTuple):
    """A call that the node has read from the stream, and not answered yet."""

    entry: bytes
    client: str
    number: int
    last_word: bytes = b""  # The entry of that, which stays in the stream for as long as the call's own.


@dataclass(slots=True)
class _WaitingCall:
    taken: Taken
    call: Call
    names: list[ResultName]  # Of the inputs that it lacks.
    has_failed: bool = False


def _worth_a_look(line: Iterable[_WaitingCall]) -> Iterator[_WaitingCall]:
    """A client's first calls, with at most one whose inputs may not be there yet. Each input can cost a read."""
    in_doubt = 0
    for waiting in islice(line, CALLS_IN_LOOK):
        in_doubt += bool(waiting.names and not waiting.taken.last_word)
        if in_doubt > 1:
            return
        yield waiting


class WaitingCalls:
    """Use it on the event loop. It passes each call on to `run` or to `fail`, in its client's order."""

    def __init__(
        self,
        host: Host,
        owner: str | None,
        run: Callable[[list[Taken], list[Call]], None],
        fail: Callable[[list[Taken], str], None],
        has_room: Callable[[], bool],
    ) -> None:
        self.was_used = False
        self.by_client: dict[str, OrderedDict[int, _WaitingCall]] = {}
        self._host, self._owner, self._run, self._fail, self._has_room = host, owner, run, fail, has_room
        self._absences: Counter[str] = Counter()
        self._is_looking = self._looks_again = self._is_ticking = False

    def take(self, taken: list[Taken], calls: list[Call]) -> list[Taken]:
        """Take entries of the stream. Returns the last words about calls that no longer wait."""
        self.was_used, needless = True, []
        for each, call in zip(taken, calls, strict=True):
            line = self.by_client.get(each.client) or OrderedDict()
            if call[0] or not call[1].startswith(INPUTS_MARK):
                self.by_client[each.client] = line
                line[each.number] = _WaitingCall(each, call, named_inputs(call[1]))
            elif (waiting := line.get(each.number)) and not waiting.taken.last_word:
                inputs = split_inputs(call[1])[0]
                waiting.taken, waiting.has_failed = waiting.taken._replace(last_word=each.entry), not inputs
                waiting.call = waiting.call[0], with_inputs(split_inputs(waiting.call[1])[1], inputs)
                waiting.names = named_inputs(waiting.call[1])
            else:
                needless.append(each)
        self.look()
        if not self._is_ticking:
            self._tick_later()
        return needless

    def look(self) -> None:
        """Fetch the inputs of each client's first calls, and pass on the calls that have theirs."""
        self._looks_again = self._is_looking
        if self._is_looking or not self.by_client or not self._has_room():
            return
        self._is_looking = True
        first = [each for line in self.by_client.values() for each in _worth_a_look(line.values())]
        names = {name for each in first for name in each.names}
        fetch_results(self._host, self._owner, names, partial(self._fetched, [(each, each.taken) for each in first]))

    def close(self) -> None:
        """The calls stay in the stream, for the actor's next attempt."""
        self.by_client = {}

    def _fetched(self, looked_for: list[tuple[_WaitingCall, Taken]], results: Results) -> None:
        """After its last word, a call waits no longer. If an input is missing then, its process raises the error."""
        taken, calls, failed = [], [], []
        for waiting, as_it_was in looked_for:
            if waiting.taken is not as_it_was:  # Its last word came during the fetch, so another follows.
                continue
            if found := {name: results[name] for name in waiting.names if name in results}:
                waiting.call = with_results(waiting.call, found)
                waiting.names = named_inputs(waiting.call[1])
            line = self.by_client.get(as_it_was.client)
            if not line or next(iter(line.values())) is not waiting:
                continue
            if waiting.has_failed:
                failed.append(as_it_was)
            elif as_it_was.last_word or not waiting.names:
                taken.append(as_it_was)
                calls.append(waiting.call)
            elif self._absences[as_it_was.client] >= _LOOKS_WHILE_ABSENT:
                failed.append(as_it_was)
            else:
                continue
            line.popitem(last=False)
            if not line:
                del self.by_client[as_it_was.client]
        if taken:
            self._run(taken, calls)
        self._fail(failed, "An input of this call failed, or its client was away for too long.")
        self._is_looking = False
        if self._looks_again or failed:
            self._host.loop.call_soon(self.look)

    def _tick_later(self) -> None:
        self._is_ticking = bool(self.by_client)
        if self._is_ticking:
            self._host.loop.call_later(_LOOK_EVERY_S, self._tick)

    def _tick(self) -> None:
        def counted(replies: list[Any]) -> None:
            absent = set(clients) - clients_present(clients, replies[0]) if isinstance(replies[0], list) else ()
            self._absences = Counter({client: self._absences[client] + 1 for client in absent})
            self.look()
            self._tick_later()

        clients = list(self.by_client)
        self._host.fetch([asking_for_clients(self._host.link.keys, clients)], counted)
