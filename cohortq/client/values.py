"""The large values of one client: those that it has stored on its own machine, and results that nodes keep for it.

A file is kept for as long as a `Hold` on it exists. Calls, futures and the handles of `put` have those, so Python's own
counting of references tells when nothing can use a file any more.
"""

import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import redis

from ..events.transport.connection import Command, Link
from ..events.transport.retry import Retrier
from ..workers.access.calls.storage import KEPT_S
from ..workers.access.values.folders import (
    Buffer,
    Folder,
    digest_of,
    laid_out,
    map_buffers,
    new_source,
    place_of_values,
    remove_abandoned,
    storing,
)
from ..workers.access.values.outlines import Held, Hold
from ..workers.access.values.references import OutlineSection, ValueFile, ValueLost, files_in, outline
from ..workers.access.values.transfer import Deposit, ValueServer, deposit, download, released_key

NEAR_BYTES = 1 << 20  # A call prefers a node that has this much of its large values.
LINGER_S = 1.0  # An argument is kept this long after its last call, for the next, unless another is stored meanwhile.


class Unread(Protocol):
    """A large result that the program hasn't asked for yet."""

    def fetch(self) -> Future[None]: ...

    def map_local_files(self) -> bool: ...


class _Stored(NamedTuple):
    file: ValueFile
    hold: weakref.ref[Hold]


class ClientStore:
    """Implements `Store`. It makes its folder, and starts its threads, only when the first large value comes."""

    def __init__(self, link: Link) -> None:
        self.in_use: dict[Future[Any], tuple[str, list[Hold]]] = {}  # By call to an actor: its payload, and holds.
        self.unread: weakref.WeakSet[Unread] = weakref.WeakSet()
        self._link, self._place, self._pid = link, place_of_values(), os.getpid()
        self._lock = threading.RLock()
        self._folder: Folder | None = None
        self._server: ValueServer | None = None
        self._opened = ExitStack()
        self._stored: dict[str, _Stored] = {}  # By digest.
        self._unused: deque[tuple[float, ValueFile]] = deque()  # Our files, each with when it lost its last hold.
        self._results: weakref.WeakValueDictionary[str, Hold] = weakref.WeakValueDictionary()
        self._dropped: SimpleQueue[ValueFile | None] = SimpleQueue()  # Any thread adds, even during a collection.
        self._freeing = threading.Thread(target=self._free_dropped, name="cohortq-values", daemon=True)
        self._closed = threading.Event()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def write(self, buffers: Sequence[Buffer]) -> Hold:
        """Store the buffers, unless equal ones are stored already."""
        digest = digest_of(content := laid_out(buffers))
        with self._lock, storing(sum(map(len, content)), self._place, "on this machine"):
            if known := self._stored.get(digest):
                file = known.file
                if hold := known.hold():
                    return hold
            else:
                self._serve()
                self._remove_unused(since=time.monotonic())
                file = self._own_folder().write(digest, content)
            hold = self._hold(file)
            self._stored[digest] = _Stored(file, weakref.ref(hold))
            return hold

    def read(self, file: ValueFile) -> list[memoryview]:
        """What has to be fetched is left in a file with no name, which goes when its buffers do."""
        with storing(file.size_bytes, self._place, "on this machine"):
            if buffers := self.find(file):
                return buffers
            with self._own_folder().new_file(None) as copy:
                download(self._link, file, copy)
                return map_buffers(copy)

    def find(self, file: ValueFile) -> list[memoryview] | None:
        """The file's buffers, if it is on this machine."""
        if self.is_closed:
            advice = "Use the object itself in place of its handle, or keep the client open."
            raise ValueLost(f"The value was freed when its client was shut down. {advice}", file.source)
        return self._own_folder().find(file)

    def take_result(self, body: bytes) -> Held:
        """Hold the files of a result. A result that is delivered twice shares its holds."""
        return Held.of(
            body,
            [
                self._results.get(file.name) or self._results.setdefault(file.name, self._hold(file))
                for file in files_in(body)
            ],
        )

    def keep_for(self, future: Future[Any], payload: str, holds: list[Hold]) -> None:
        """Keep files until a call to an actor is answered."""
        self.in_use.setdefault(future, (payload, []))[1].extend(holds)
        Future.add_done_callback(future, lambda done: self.in_use.pop(done, None))

    def note_lost(self, source: str, inputs: Sequence[Hold] = ()) -> None:
        """Note that a keeper has lost a result. The others that it has now are taken for lost too.

        That goes for this client's results, and for `inputs`, which may be another client's.
        """
        for hold in [*self._results.values(), *inputs]:
            hold.is_lost |= hold.file.source == source

    def set_aside(self, pickled: bytes) -> bytes:
        """An outline in the place of a pickle, which goes into a file. If that can't be done, the pickle."""
        with suppress(OSError, RuntimeError):
            hold = self.write([[pickled]])
            return Held.of(outline([OutlineSection(hold.file, None)]), [hold])
        return pickled

    def deposit(self, workload: str, payload: str, holds: list[Hold], *, is_for_calls: bool = False) -> None:
        """Have the projector keep these files for work that may outlast this client."""
        if holds:
            deposit(self._link, [Deposit(hold.file, workload, payload, is_for_calls) for hold in holds])

    def fetch_unread(self) -> None:
        """Fetch the results that the program may still ask for, so that it can after the client is shut down."""
        for result in list(self.unread):
            wait([result.fetch()])

    def node_with_most_of(self, holds: list[Hold]) -> str | None:
        """The node that is known to have the most of these files, if fetching them would take a while."""
        sizes: Counter[str] = Counter()
        for file in (hold.file for hold in holds if not hold.is_lost):
            if node := file.node or (self._server and self._server.fetched_by.get(file.name)):
                sizes[node] += file.size_bytes
        return next((node for node, size_bytes in sizes.most_common(1) if size_bytes >= NEAR_BYTES), None)

    def close(self) -> None:
        """Free every file. What is mapped stays readable."""
        for result in list(self.unread):
            result.map_local_files()
        self._closed.set()
        if self._freeing.ident:
            self._dropped.put(None)
            self._freeing.join(LINGER_S)
            with suppress(redis.RedisError):  # Their keepers also notice that we have gone.
                self._release([hold.file for hold in list(self._results.values())])
        with self._lock:
            self._opened.close()

    def _own_folder(self) -> Folder:
        if not self._folder:
            with self._lock:
                if not self._folder:
                    self._folder = Folder(new_source("client"), self._place)
                    self._opened.callback(self._folder.close)
                    remove_abandoned(self._folder.path.parent)
        return self._folder

    def _serve(self) -> None:
        if self.is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._pid != os.getpid():
            raise RuntimeError("A Client can't be used after a fork. Make a new one in this process.")
        if not self._server:
            self._own_folder().remove_after_us()
            self._server = self._opened.enter_context(ValueServer(self._link, self._own_folder().path))

    def _hold(self, file: ValueFile) -> Hold:
        if not self._freeing.ident:
            with suppress(RuntimeError):  # Another thread has just started it.
                self._freeing.start()
        hold = Hold(file, self)
        weakref.finalize(hold, self._note_dropped, file).atexit = False
        return hold

    def _note_dropped(self, file: ValueFile) -> None:
        if not file.node:
            self._unused.append((time.monotonic(), file))
        self._dropped.put(file)

    def _free_dropped(self) -> None:
        retrier = Retrier(self._link, background=True, stop=self._closed)
        results: list[ValueFile] = []
        is_last = False
        while not is_last:
            with suppress(Empty):
                dropped = [self._dropped.get(timeout=LINGER_S / 4 if self._unused or results else None)]
                dropped += [self._dropped.get() for _ in range(self._dropped.qsize())]
                results += [file for file in dropped if file and file.node]
                is_last = None in dropped
            with retrier:
                self._release(results)
                results = []
            with self._lock:
                self._remove_unused(since=time.monotonic() - LINGER_S)

    def _release(self, results: list[ValueFile]) -> None:
        keys = self._link.keys
        commands: list[Command] = [("RPUSH", released_key(keys, file.source), file.name) for file in results]
        commands += [("EXPIRE", released_key(keys, source), KEPT_S) for source in {file.source for file in results}]
        if commands:
            self._link.transact(commands)

    def _remove_unused(self, since: float) -> None:
        """Remove our files that have had no hold since then. Hold the lock."""
        while self._unused and self._unused[0][0] <= since:
            name = self._unused.popleft()[1].name
            known = self._stored.get(digest := name.partition(".")[0])
            if known and known.file.name == name and not known.hold():
                del self._stored[digest]
                assert self._folder and self._server
                self._server.fetched_by.pop(name, None)
                with suppress(OSError):
                    os.unlink(self._folder.path / name)
