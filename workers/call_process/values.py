"""A call process's large values. It leaves them in the folder of its node's keeper, which it never has to wait for."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ..access.values.folders import (
    KEEPER_VARIABLE,
    Buffer,
    Folder,
    digest_of,
    laid_out,
    map_buffers,
    place_of_values,
    storing,
    wake_up_address,
)
from ..access.values.outlines import Hold
from ..access.values.references import ValueFile

if TYPE_CHECKING:
    from ...events.transport.connection import Link


class NodeStore:
    """Implements `Store`. It reads the environment at once, as calls may change that."""

    def __init__(self) -> None:
        self._source, self._place = os.environ.get(KEEPER_VARIABLE, ""), place_of_values()
        self._node = os.environ.get("COHORTQ_NODE", "")

    def write(self, buffers: Sequence[Buffer]) -> Hold:
        content = laid_out(buffers)
        with storing(sum(map(len, content)), self._place, f"on node {self._node}"):
            return Hold(self._folder.write(digest_of(content), content, self._node), self)

    def read(self, file: ValueFile) -> list[memoryview]:
        """If the file isn't on this machine, one process fetches it, and the others wait for that."""
        with storing(file.size_bytes, self._place, f"on node {self._node}"):
            if buffers := self._folder.find(file):
                return buffers
            from ..access.values.transfer import download

            with self._folder.locked_for(file):
                if not (buffers := self._folder.find(file)):
                    with self._folder.new_file(self._folder.path_of_copy(file).name) as copy:
                        download(self._link, file, copy, self._node)
                        buffers = map_buffers(copy)
            return buffers

    @cached_property
    def _folder(self) -> Folder:
        folder = Folder(self._source, self._place)
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto(b"", socket.MSG_DONTWAIT, wake_up_address(self._source))
        return folder

    @cached_property
    def _link(self) -> "Link":
        from ..access.locate import open_cluster

        return open_cluster()
