"""How the file of a large value gets to another machine: in chunks, as answers to questions (see `rpc`).

Its source answers on its owner's channels, which Redis lets only that user and admins use. So nobody else can read a
value, or answer in its source's place.
"""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from math import inf
from pathlib import Path
from typing import BinaryIO, NamedTuple

import redis

from ....events.errors import Refused
from ....events.transport.connection import Link
from ....events.transport.keys import Keys
from ....events.transport.retry import RETRY_S, Retrier
from ..file_transfer import read_chunk
from ..rpc import CHUNK_BYTES, RPC_TIMEOUT_S, NoAnswer, RpcClient, RpcRequest, RpcResponse, RpcServer
from .folders import new_hasher
from .references import FILE_NAME, ValueFile, ValueLost

DEPOSITS = "the projector"  # The name under which that serves the values of work that outlasts its client.


class _Patience(NamedTuple):
    """How long a source may take to answer before its files count as lost."""

    absent_s: float  # It doesn't listen. It may be starting, or reconnecting.
    silent_s: float  # It listens, but its machine may be cut off.


# A client is silent for as long as its program keeps Python's lock, and its work ends when it does.
_PATIENCE = {"client": _Patience(RPC_TIMEOUT_S, inf), "keeper": _Patience(RPC_TIMEOUT_S, 60)}
_given_up: set[str] = set()  # The sources that this process has waited for in vain. It doesn't wait for them again.


class Deposit(NamedTuple):
    """Asks the projector to keep a file until a workload has ended, or an actor has answered its present calls."""

    file: ValueFile
    workload: str
    payload: str
    is_for_calls: bool


def holders_key(keys: Keys, source: str) -> str:
    """A hash from the name of each result that a keeper has to the client that it was sent to."""
    return keys.own("python", "holders", source)


def released_key(keys: Keys, source: str) -> str:
    """A list of the names of a keeper's results that their clients no longer need."""
    return keys.own("python", "released", source)


class ValueServer(RpcServer):
    """While entered, serves the files in a source's folder, and notes on which node each was last fetched."""

    def __init__(self, link: Link, folder: Path) -> None:
        super().__init__(link, folder.name, self._respond, as_owner=True)
        self.fetched_by: dict[str, str] = {}
        self._folder = folder

    def __exit__(self, *_: object) -> None:
        """Stop listening at once, so that nobody waits for an answer."""
        super().__exit__()
        with suppress(redis.RedisError):
            self._link.call("PUBLISH", self._channel, b"")

    def _respond(self, question: RpcRequest) -> RpcResponse:
        if question.get("node"):
            self.fetched_by[question["name"]] = question["node"]
        return answer_about_values(self._folder, question)


def answer_about_values(folder: Path, question: RpcRequest) -> RpcResponse:
    """Which of some files the folder has, or a chunk of one."""
    if "names" in question:
        return RpcResponse({"kept": [name for name in question["names"] if _path(folder, name).exists()]})
    chunk = read_chunk(_path(folder, question["name"]), question["offset"])
    return RpcResponse({"missing": chunk is None}, chunk or b"")


def _path(folder: Path, name: str) -> Path:
    if not re.match(FILE_NAME, name):
        raise ValueError(name)
    return folder / name


def download(link: Link, file: ValueFile, target: BinaryIO, node: str = "") -> None:
    """Copy a file from its source, through any outage of Redis. `node` is where we are. Raises `ValueLost`."""
    hasher = new_hasher()
    for chunk in _chunks(link, file, node):
        hasher.update(chunk)
        target.write(chunk)
    target.flush()
    if hasher.hexdigest() != file.name.partition(".")[0]:
        raise _lost(file, "has a damaged copy of it")


def _chunks(link: Link, file: ValueFile, node: str) -> Iterator[bytes]:
    with closing(RpcClient(link, as_owner=True)) as asker:
        for offset in range(0, file.size_bytes, CHUNK_BYTES):
            chunk = _ask(link, asker, file, {"name": file.name, "offset": offset, "node": node})
            yield chunk[: min(CHUNK_BYTES, file.size_bytes - offset)]


def _ask(link: Link, asker: RpcClient, file: ValueFile, question: RpcRequest) -> bytes:
    """A chunk from the file's source. A client that has left may have deposited the file with the projector."""
    kind, since = file.source.partition("-")[0], time.monotonic()
    patience = _PATIENCE.get(kind, _PATIENCE["keeper"])
    while True:
        try:
            answer, is_listening = asker.ask_once(file.source, question), asker.listeners > 0
            if not (answer.data if answer else is_listening):
                if (deposited := asker.ask_once(DEPOSITS, question)) and deposited.data:
                    return deposited.data
                if not deposited and kind == "client":  # Detached work waits for a projector that is down.
                    since = time.monotonic()
            if answer:
                break
        except redis.RedisError as error:
            asker.close()
            Retrier(link).wait_out(error)
            since = time.monotonic()
            continue
        waited_s = inf if file.source in _given_up and not is_listening else time.monotonic() - since
        if waited_s > (patience.silent_s if is_listening else patience.absent_s):
            _given_up.add(file.source)
            raise _lost(file, "doesn't answer" if is_listening else "is gone")
        time.sleep(RETRY_S)
    if not answer.data:
        raise _lost(
            file, f"can't read it: {answer.fields['error']}" if "error" in answer.fields else "no longer has it"
        )
    return answer.data


def deposit(link: Link, deposits: Iterable[Deposit]) -> None:
    """Wait until a projector has its own copy of each file. Raises `Refused` if none takes one."""
    with closing(RpcClient(link, as_owner=True)) as asker:
        for file, *terms in deposits:
            answer: RpcRequest = {}
            while not answer.get("done"):
                try:
                    answer = asker.ask(DEPOSITS, {"deposit": [list(file), *terms]}).fields
                except NoAnswer:
                    answer = {"refused": "None answers. Start one with `cohortq worker projector`."}
                if "refused" in answer:
                    raise Refused(f"A projector must keep these large arguments. {answer['refused']}")


def in_thread(transfer: Callable[[], None]) -> Future[None]:
    """Start a transfer in a thread that doesn't keep the process from exiting."""
    ended: Future[None] = Future()

    def run() -> None:
        try:
            transfer()
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    threading.Thread(target=run, name="cohortq-transfer", daemon=True).start()
    return ended


def _lost(file: ValueFile, cause: str) -> ValueLost:
    keeper = f"node {file.node}" if file.node else "its client"
    return ValueLost(f"A value of {file.size_bytes:,} bytes was kept by {keeper}, which {cause}.", file.source)
