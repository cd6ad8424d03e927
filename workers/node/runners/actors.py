"""Running actors, each in a process of its own, with calls from its own stream.

A call runs at most once. It stays in the stream until it is answered. A consumer group, named for the grant, is the
*mark* of how far the node has read. A node that sees the process end knows which calls had begun: it fails those and
removes the mark, so the rest go to the next attempt. If the next attempt finds a mark, the node vanished. Any call
before the mark may then have run, so they all fail.

A result is stored as an input only if its client has asked for that in time. Otherwise the client passes it on.
"""

import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import redis

from ....events.transport.connection import SILENCE_S, URGENT_BLOCK_S, Entry, checked
from ....events.transport.retry import Retrier
from ...access.calls.from_users import ActorCallEntry, read_actor_call, read_stored
from ...access.calls.inputs import INPUTS_MARK, KEEP_RESULT, single_name
from ...access.calls.storage import KEPT_S, calls_key, delivery, storing_single
from ...access.calls.wire import BEGUN_FD, Call, CallOutcome, CallResult, result_of
from ..processes.exits import Exit
from .call_process import CallProcess, faults_reported
from .inputs import Results, fetch_inputs, with_results
from .payloads import MISSING, LoadedCall, Payloads
from .print_relay import caller_label
from .protocol import Host, Slot
from .waiting_calls import CALLS_IN_LOOK, Taken, WaitingCalls

CALLS_IN_BATCH = 1000
_WISHES_KEPT = 10 * CALLS_IN_BATCH  # One that came after its answer is never used up, so the oldest are dropped.
_PIPE_BYTES = 4096  # The least that a pipe holds.

# Moves the mark to this grant, unless a later one has it, and returns where it stands. ARGV[2] overrides that.
_CLAIM = """
local group = redis.call('EXISTS', KEYS[1]) == 1 and redis.call('XINFO', 'GROUPS', KEYS[1])[1]
if group and tonumber(group[2]) > tonumber(ARGV[1]) then return false end
local mark = ARGV[2] ~= '' and ARGV[2] or group and group[8] or '0-0'
if group then redis.call('XGROUP', 'DESTROY', KEYS[1], group[2]) end
redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], mark, 'MKSTREAM')
redis.call('EXPIRE', KEYS[1], ARGV[3])
return mark
"""

# Deletes the stream if it is empty, unless a later grant reads it.
_DROP_IF_EMPTY = """
if redis.call('EXISTS', KEYS[1]) == 0 or redis.call('XLEN', KEYS[1]) > 0 then return end
local group = redis.call('XINFO', 'GROUPS', KEYS[1])[1]
if not group or group[2] == ARGV[1] then redis.call('DEL', KEYS[1]) end
"""


class ActorRunner:
    def __init__(self, host: Host) -> None:
        self._host = host

    def run(self, slot: Slot) -> None:
        [task] = slot.tasks

        def begin(work: LoadedCall, inputs: Results) -> None:
            with faults_reported(self._host, slot, [task]):
                ActorAttempt(self._host, slot, work._replace(call=with_results(work.call, inputs)))

        def loaded(work: list[LoadedCall | None]) -> None:
            if work[0]:
                fetch_inputs(self._host, slot.order.get("owner"), [work[0]], partial(begin, work[0]))
            else:
                slot.finished(task, None, 0, "unstartable", MISSING)

        Payloads(self._host).load(slot.order.get("owner"), [task], loaded)

    def recall(self, slot: Slot) -> None:
        """There is nothing to return, as an actor is its slot's only task."""

    def close(self) -> None:
        """There is nothing to stop, as no actor outlives its slot."""


class ActorAttempt:
    """One life of an actor's process. A thread reads calls from the stream, and all else runs on the event loop."""

    def __init__(self, host: Host, slot: Slot, work: LoadedCall) -> None:
        self._host, self._slot, self._task = host, slot, work.task
        self._keys = host.link.keys.of(slot.order.get("owner"))
        self._payload = work.task.program["payload"]
        self._stream, self._group = calls_key(self._keys, self._payload), slot.order["grant"]
        self._constructed: CallOutcome | None = None
        self._began = self._claimed = False
        self._taken: dict[int, Taken] = {}  # By position: the process is sent them, and begins them, in that order.
        self._sent = self._begun = 0  # Counts of calls. The second is as of the last look at the pipe.
        self._calls_at_once = 1
        self._wishes: OrderedDict[tuple[str, int], bool] = OrderedDict()  # The client and number of each `KEEP_RESULT`.
        self._batches: deque[int] = deque()  # The first position of each that the process has had no room to begin.
        self._room = threading.Semaphore()  # One batch may wait behind those that run.
        self._ended = threading.Event()
        self._waiting = WaitingCalls(host, slot.order.get("owner"), self._run, self._fail, self._is_short_of_calls)
        self._beginnings, theirs = os.pipe()  # It has a byte for each call that has begun.
        try:
            os.set_blocking(self._beginnings, False)
            fds = {BEGUN_FD: theirs}
            self._child = CallProcess(host, "serve_actor", slot, work, self._on_messages, self._exited, fds)
        except OSError:
            os.close(self._beginnings)
            raise
        finally:
            os.close(theirs)
        self._child.send((work.call, work.task.program.get("max_concurrency")), replies=2)
        slot.process = self._child.process
        slot.started(work.task)

    def _on_messages(self, messages: list[tuple[CallOutcome, int] | None]) -> None:
        """None says that the process has started. Then comes its constructor's outcome, and then those of calls."""
        self._began = True
        answered = []
        for outcome, number in filter(None, messages):
            if not self._constructed:
                self._note_construction(outcome, calls_at_once=number)
            elif taken := self._taken.pop(number, None):
                answered.append((taken, result_of(self._payload, taken.number, outcome)))
        self._deliver(answered)
        self._make_room()
        if self._waiting.by_client:
            self._waiting.look()

    def _is_short_of_calls(self) -> bool:
        return len(self._taken) < self._calls_at_once + CALLS_IN_LOOK

    def _last_with_room(self) -> int:
        """The position of the last call that can have begun, given how many have been answered."""
        return self._sent - len(self._taken) + self._calls_at_once

    def _make_room(self) -> None:
        """Let another batch be read for each that the process can now have begun."""
        while self._batches and self._batches[0] <= self._last_with_room():
            self._batches.popleft()
            self._room.release()

    def _count_beginnings(self) -> None:
        """Empty the pipe. It is watched only while the process could fill it, as each byte would wake the node."""
        has_closed = False
        with suppress(BlockingIOError):
            begun = len(os.read(self._beginnings, 1 << 20))
            self._begun, has_closed = self._begun + begun, not begun
        if self._sent - self._begun > _PIPE_BYTES and not has_closed and not self._ended.is_set():
            self._host.loop.add_reader(self._beginnings, self._count_beginnings)
        else:
            self._host.loop.remove_reader(self._beginnings)

    def _note_construction(self, answer: CallOutcome, calls_at_once: int) -> None:
        self._constructed, self._calls_at_once = answer, calls_at_once
        if calls_at_once > 1:
            self._child.gather_s = 0  # The other calls may be waiting for what this answer's caller does next.
        if not answer[0]:
            threading.Thread(target=self._take_calls, name="cohortq-actor", daemon=True).start()
            return
        if self._task.client:
            self._send_results(self._task.client, [result_of(self._payload, 0, answer)])
        self._child.process.stop(self._slot.order["grace_s"])

    def _deliver(self, answered: list[tuple[Taken, CallResult]]) -> None:
        if not answered:
            return
        by_client: dict[str, list[CallResult]] = {}
        for taken, result in answered:
            if self._wishes and self._wishes.pop((taken.client, taken.number), False) and result[2] == "returned":
                result = self._keep(taken, result[3])
            by_client.setdefault(taken.client, []).append(result)
        for client, results in by_client.items():
            self._send_results(client, results)
        if self._calls_at_once > 1 or self._waiting.was_used:  # Earlier calls may still be running, or waiting.
            self._delete([taken for taken, _ in answered])
        else:
            milliseconds, sequence = map(int, answered[-1][0].entry.split(b"-"))
            self._host.write(("XTRIM", self._stream, "MINID", f"{milliseconds}-{sequence + 1}"))

    def _note_wishes(self, wishes: list[Taken]) -> None:
        self._wishes.update(((wish.client, wish.number), True) for wish in wishes)
        while len(self._wishes) > _WISHES_KEPT:
            self._wishes.popitem(last=False)
        self._delete(wishes)

    def _keep(self, call: Taken, body: bytes) -> CallResult:
        self._host.write(*storing_single(self._keys, single_name(self._payload, call.client, call.number), body))
        return self._payload, call.number, "kept", body

    def _delete(self, calls: list[Taken]) -> None:
        entries = [taken.entry for taken in calls] + [taken.last_word for taken in calls if taken.last_word]
        for first in range(0, len(entries), CALLS_IN_BATCH):
            self._host.write(("XDEL", self._stream, *entries[first : first + CALLS_IN_BATCH]))

    def _send_results(self, client: str, results: list[CallResult]) -> None:
        self._host.write(
            *self._host.keepers.claims(self._keys, client, results), *delivery(self._keys, client, results)
        )

    def _fail(self, calls: list[Taken], why: str) -> None:
        self._deliver([(taken, (self._payload, taken.number, "lost", why.encode())) for taken in calls])

    def _exited(self, exit: Exit) -> None:
        self._ended.set()
        self._waiting.close()
        self._room.release()
        ending, reason = self._child.ending(exit, began=self._began)
        self._count_beginnings()
        os.close(self._beginnings)
        last_begun = min(self._begun, self._last_with_room())
        interrupted = [taken for position, taken in self._taken.items() if position <= last_begun]
        self._fail(interrupted, f"The actor ended while it ran this call. {reason or 'It was stopped.'}")
        if self._claimed:
            self._host.write(("XGROUP", "DESTROY", self._stream, self._group))
        if self._constructed and (raised := self._constructed[0]):
            self._slot.finished(self._task, 1, exit.seconds, None, f"Its constructor raised {raised}.")
        else:
            self._slot.finished(self._task, exit.code, exit.seconds, ending, reason)

    def _take_over(self, orphans: list[Entry]) -> None:
        """Fail the calls that an earlier attempt's node had taken when it vanished."""
        self._claimed = True
        taken = [Taken(entry, *self._read_entry(fields.get(b"call", b""))[:2]) for entry, fields in orphans]
        self._fail(taken, "The actor's node was lost after it took this call, which may have run.")

    def _take(self, taken: list[Taken], calls: list[Call], has_inputs: bool) -> None:
        self._batches.append(self._sent + 1)
        if has_inputs or self._waiting.by_client:
            self._delete(self._waiting.take(taken, calls))
        else:
            self._run(taken, calls)
        self._make_room()

    def _run(self, taken: list[Taken], calls: list[Call]) -> None:
        self._taken.update(enumerate(taken, self._sent + 1))
        self._sent += len(taken)
        labels = (caller_label(each.client, each.number) for each in taken)
        self._child.send(list(zip(labels, calls, strict=True)), replies=len(calls))
        if self._sent - self._begun > _PIPE_BYTES:
            self._count_beginnings()

    def _take_calls(self) -> None:
        link = self._host.link
        server: Any = link.redis
        how = "COUNT", CALLS_IN_BATCH, "BLOCK", round(URGENT_BLOCK_S * 1000), "NOACK"
        read_on = [("XREADGROUP", "GROUP", self._group, "node", *how, "STREAMS", self._stream, ">")]
        cursor, retrier = b"", Retrier(link, also=(redis.ResponseError,), background=True, stop=self._ended)
        while not self._ended.is_set():
            with retrier:
                # After an outage this puts the mark back, as a read may have moved it with no reply.
                if not (mark := server.eval(_CLAIM, 1, self._stream, self._group, cursor, KEPT_S)):
                    return
                if not cursor:
                    self._on_loop(partial(self._take_over, server.xrange(self._stream, "-", mark)))
                cursor = mark
                while not self._ended.is_set():
                    for _, entries in checked(link.exchange(read_on, URGENT_BLOCK_S + SILENCE_S))[0] or ():
                        cursor = entries[-1][0]
                        self._hand_over(entries)
        with suppress(redis.RedisError):  # If its client deleted it while the process ended, a claim has made it again.
            server.eval(_DROP_IF_EMPTY, 1, self._stream, self._group)

    def _hand_over(self, entries: Any) -> None:
        """Give the event loop the calls in these entries of the stream, once it has room. Wishes needn't wait."""
        taken, calls, wishes, has_inputs = [], [], [], False
        for entry, words in entries:
            client, number, call = self._read_entry(words[1])
            if call == KEEP_RESULT:
                wishes.append(Taken(entry, client, number))
                continue
            taken.append(Taken(entry, client, number))
            calls.append(call)
            has_inputs |= call[1].startswith(INPUTS_MARK)
        if wishes:
            self._on_loop(partial(self._note_wishes, wishes))
        if calls:
            self._room.acquire()
            self._on_loop(partial(self._take, taken, calls, has_inputs))

    def _read_entry(self, stored: bytes) -> ActorCallEntry:
        """One that can't be read is nobody's, and an empty call."""
        try:
            return read_stored(read_actor_call, stored, self._keys.owner)
        except ValueError:
            return "", 0, (b"", b"")

    def _on_loop(self, act: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The node has stopped.
            self._host.loop.call_soon_threadsafe(lambda: None if self._ended.is_set() else act())
