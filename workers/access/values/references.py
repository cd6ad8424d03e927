"""What stands for a large function, argument or result.

Each of those travels as bytes. They are a pickle if it is small, and else an *outline*, which names the files that hold
the bulk. `pickles.loads` turns either into the object, so whatever only passes them on needn't tell them apart.
"""

from typing import Annotated, NamedTuple

import msgspec

from ....events import limits
from ....events.errors import CohortqError

LARGE_BYTES = 128 << 10  # A pickle above this is stored in files.
OUTLINE_MARK = b"\0outline:"  # No pickle or encoded failure starts so.

FILE_NAME = r"\A[0-9a-f]{64}\.[0-9a-f]{16}\Z"
SOURCE_NAME = r"\A[a-z]+-[0-9a-f]{16}\Z"


class ValueFile(NamedTuple):
    """A reference to one file."""

    # The digest of its content, and a random suffix. So freeing a file can't hit an equal one that was stored later.
    name: Annotated[str, msgspec.Meta(pattern=FILE_NAME)]
    size_bytes: int
    source: Annotated[str, msgspec.Meta(pattern=SOURCE_NAME)]  # The process that keeps it, and serves it.
    node: Annotated[str, msgspec.Meta(max_length=limits.NAME_LENGTH)] = ""  # Where that is, unless it is a client.


class OutlineSection(NamedTuple):
    """One of the pickles in an outline. The last is the value, and it may refer to the objects of those before it."""

    pickle: bytes | ValueFile
    buffers: ValueFile | None  # Pickle's out-of-band buffers, such as the data of arrays.


class NotStored(CohortqError, OSError):
    """A large value couldn't be written, as when a disk is full."""


class ValueLost(CohortqError):
    """A large value is gone with the node or the client that kept it. Its arguments are a message and that source."""

    def __str__(self) -> str:
        return str(self.args[0])

    @property
    def source(self) -> str:
        return str(self.args[1])


_read_sections = msgspec.msgpack.Decoder(list[OutlineSection]).decode


def outline(sections: list[OutlineSection]) -> bytes:
    return OUTLINE_MARK + msgspec.msgpack.encode(sections)


def sections_of(body: bytes) -> list[OutlineSection]:
    """Raises `ValueError` if it is no outline. A node may read a user's bytes with this."""
    return _read_sections(body[len(OUTLINE_MARK) :])


def files_in(body: bytes) -> list[ValueFile]:
    """The files that a pickle or an outline names."""
    if not body.startswith(OUTLINE_MARK):
        return []
    return [part for section in sections_of(body) for part in section if isinstance(part, ValueFile)]


def full_size(body: bytes) -> int:
    """The bytes of a pickle, or of an outline with its files."""
    return len(body) + sum(file.size_bytes for file in files_in(body))
