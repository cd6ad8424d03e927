"""Turning a large value into an outline and its files, and back."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .folders import Buffer
from .references import OutlineSection, ValueFile, outline, sections_of

_OUT_OF_BAND_BYTES = 64 << 10  # Copying a smaller buffer costs less than mapping it.

Read = Callable[[ValueFile], list[memoryview]]  # Maps a file's buffers, after fetching it if need be.


class Store(Protocol):
    """Where a process keeps the large values that it makes, and how it gets those of others."""

    def write(self, buffers: Sequence[Buffer]) -> "Hold": ...

    def read(self, file: ValueFile) -> list[memoryview]: ...


@dataclass(eq=False)
class Hold:
    """A client keeps a file for as long as such an object refers to it."""

    file: ValueFile
    store: Store
    is_lost: bool = False  # It is known to be gone with its node.


class Held(bytes):
    """A pickle or an outline, with the holds on the files that it needs. Whatever keeps it keeps them."""

    holds: list[Hold]

    @classmethod
    def of(cls, body: bytes, holds: list[Hold]) -> "Held":
        held = cls(body)
        held.holds = holds
        return held


def holds_of(*bodies: object) -> list[Hold]:
    return [hold for body in bodies if isinstance(body, Held) for hold in body.holds]


class SectionWriter:
    """The file and the buffer callback of a pickler. Pickle passes large bytes and arrays to both without a copy."""

    def __init__(self, store: Store, inline_bytes: int) -> None:
        self.holds: list[Hold] = []
        self._store, self._room_bytes = store, inline_bytes
        self._sections: list[OutlineSection] = []
        self._pieces: list[bytes | memoryview] = []
        self._buffers: list[Buffer] = []

    def write(self, piece: bytes | bytearray | pickle.PickleBuffer) -> None:
        self._pieces.append(pickle.PickleBuffer(piece).raw())

    def stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < _OUT_OF_BAND_BYTES:
            return True
        self._buffers.append([raw])
        return False

    def end_section(self) -> None:
        """Buffers get a file apart from their pickle, so an array's file is the same wherever the array occurs."""
        pieces, buffers, self._pieces, self._buffers = self._pieces, self._buffers, [], []
        pickled: bytes | ValueFile
        if (size_bytes := sum(map(len, pieces))) <= self._room_bytes:
            pickled = b"".join(pieces)
            self._room_bytes -= size_bytes
        else:
            pickled = self._stored([pieces])
        self._sections.append(OutlineSection(pickled, self._stored(buffers) if buffers else None))

    def outline(self) -> bytes:
        return outline(self._sections)

    def _stored(self, buffers: Sequence[Buffer]) -> ValueFile:
        self.holds.append(hold := self._store.write(buffers))
        return hold.file


def unpickle_outline(body: bytes, read: Read) -> Any:
    pickles: list[memoryview] = []
    buffers: list[memoryview] = []
    for pickled, out_of_band in (sections := sections_of(body)):
        pickles += read(pickled) if isinstance(pickled, ValueFile) else [memoryview(pickled)]
        buffers += read(out_of_band) if out_of_band else []
    unpickler = pickle.Unpickler(_Concatenation(pickles), buffers=buffers)  # It remembers the earlier sections.
    return [unpickler.load() for _ in sections][-1]


class _Concatenation(io.RawIOBase):
    """Reads one pickle after another. Pickle asks for nothing that spans two of them."""

    def __init__(self, pickles: Iterable[memoryview]) -> None:
        self._rest = deque(pickles)

    def readinto(self, target: Any) -> int:
        taken, rest = self._rest[0][: len(target)], self._rest.popleft()[len(target) :]
        if rest:
            self._rest.appendleft(rest)
        target[: len(taken)] = taken
        return len(taken)
