"""Keeps the large arguments of work that outlasts its client, so that it doesn't depend on the client's machine.

A client asks for a *deposit*, and the projector fetches the files from it, into a folder of its own beside the archive.
Each file there has a *claim* for each workload that needs it, and goes with its last claim. All names are made here or
checked, and a user reaches only the folder of the account that asks.
"""

import os
import shutil
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Self

import msgspec
import redis

from ...events.errors import CohortqError, Refused
from ...events.transport.connection import Link
from ...events.transport.retry import raise_passing
from ...projections.views.records import FINISHED
from ..access.calls.storage import calls_key, payload_key
from ..access.history.archive import archive_folder
from ..access.rpc import RpcRequest, RpcResponse, RpcServer
from ..access.values.references import ValueFile
from ..access.values.transfer import DEPOSITS, Deposit, answer_about_values, download, in_thread
from ..access.views import Views

SWEEP_DEPOSITS_EVERY_S = 2.0
SPARE_BYTES = 2 << 30  # Deposits leave this much of the disk free, or a tenth of it if that is less.


class _Claim(msgspec.Struct):
    owner: str | None
    workload: str
    payload: str
    calls_until_ms: int | None  # For calls to an actor: it lasts while one that was sent by then is unanswered.


class Deposits(RpcServer):
    def __init__(self, link: Link) -> None:
        super().__init__(link, DEPOSITS, self._respond)
        archive = archive_folder(link)
        self._root = archive.with_name(f"{archive.name}+values")
        self._fetches: dict[str | None, tuple[ValueFile, Future[None]]] = {}  # One at a time for each user.
        self._changing = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_sweeping, name="cohortq-deposits", daemon=True).start()
        return super().__enter__()

    def _respond(self, question: RpcRequest) -> RpcResponse:
        folder = self._root / _digest(question["asker"] or "")
        if "deposit" not in question:
            return answer_about_values(folder, question)
        try:
            is_done = self._take(question["asker"], folder, msgspec.convert(question["deposit"], Deposit))
        except (CohortqError, OSError) as error:
            return RpcResponse({"refused": str(error)})
        return RpcResponse({"done": is_done}, can_wait=not is_done)

    def _take(self, owner: str | None, folder: Path, deposit: Deposit) -> bool:
        """Claim the file, and see that it is fetched. Returns whether it is here."""
        file, workload, payload, is_for_calls = deposit
        until_ms = (int(self._link.call("TIME")[0]) + 1) * 1000 if is_for_calls else None
        claim = msgspec.json.encode(_Claim(owner, workload, payload, until_ms))
        with self._changing:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            if not (path := folder / f"{file.name}+{_digest(claim.decode())}").exists():
                with open(path, "wb") as written:
                    written.write(claim)
                    written.flush()
                    os.fsync(written)
            return self._has_fetched(owner, folder, file)

    def _has_fetched(self, owner: str | None, folder: Path, file: ValueFile) -> bool:
        if (folder / file.name).exists():
            return True
        fetched, fetch = self._fetches.pop(owner, (None, None))
        if fetch and fetched == file and fetch.done():
            fetch.result()
        if not fetch or not fetched or fetch.done():
            fetched, fetch = file, in_thread(partial(self._fetch, self._link.of(owner), folder, file))
        self._fetches[owner] = fetched, fetch
        return False

    def _fetch(self, link: Link, folder: Path, file: ValueFile) -> None:
        disk = shutil.disk_usage(folder)
        if file.size_bytes > (room_bytes := max(0, disk.free - min(SPARE_BYTES, disk.total // 10))):
            raise Refused(
                f"{file.size_bytes:,} bytes are too many for {self._root}, which has room for {room_bytes:,}."
            )
        unfinished = folder / f"{file.name}.{os.getpid()}.unfinished"
        try:
            with open(unfinished, "wb") as copy:
                download(link, file, copy)
                os.fsync(copy)
            unfinished.rename(folder / file.name)
        finally:
            unfinished.unlink(missing_ok=True)

    def _keep_sweeping(self) -> None:
        while not self._leaving.wait(SWEEP_DEPOSITS_EVERY_S):
            for folder in self._root.glob("*"):
                with suppress(OSError, redis.RedisError), self._changing:
                    self._sweep(folder)

    def _sweep(self, folder: Path) -> None:
        # A file stays while it is fetched, even if its work has ended meanwhile, as its client waits for the outcome.
        fetching = tuple(file.name for file, fetch in self._fetches.values() if not fetch.done())
        paths = [path for path in folder.iterdir() if not path.name.startswith(fetching)]
        claims = [path for path in paths if "+" in path.name and self._is_in_force(path)]
        claimed = tuple(claim.name.partition("+")[0] for claim in claims)
        for path in paths:
            if path not in claims and ("+" in path.name or not path.name.startswith(claimed)):
                path.unlink()

    def _is_in_force(self, path: Path) -> bool:
        try:
            claim = msgspec.json.decode(path.read_bytes(), type=_Claim)
        except ValueError:
            return False
        if any(record["state"] in FINISHED for record in Views(self._link).records([claim.workload])):
            return False
        keys = self._link.keys.of(claim.owner)
        [reply] = raise_passing(
            self._link.exchange(
                [("EXISTS", payload_key(keys, claim.payload))]
                if claim.calls_until_ms is None
                else [("XRANGE", calls_key(keys, claim.payload), "-", claim.calls_until_ms, "COUNT", 1)]
            )
        )
        return bool(reply) and not isinstance(reply, Exception)


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]
