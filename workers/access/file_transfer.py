"""A folder's files, served to other machines."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from ...events.transport.connection import Link
from .rpc import CHUNK_BYTES, RPC_TIMEOUT_S, RpcClient, RpcRequest, RpcResponse, RpcServer


class FileServer(RpcServer):
    """While entered, serves the files that lie directly in a folder."""

    def __init__(self, link: Link, name: str, folder: Path) -> None:
        def answer(question: RpcRequest) -> RpcResponse:
            chunk = read_chunk(folder / Path(question["file"]).name, question["offset"])
            return RpcResponse({"missing": chunk is None}, chunk or b"")

        super().__init__(link, name, answer)


def fetch(link: Link, name: str, file: str, offset: int = 0, patience_s: float = RPC_TIMEOUT_S) -> Iterator[bytes]:
    """A served file, in chunks. Raises `FileNotFoundError`, or `NoAnswer` if nobody serves `name`."""
    with closing(RpcClient(link, patience_s)) as asker:
        while True:
            answer = asker.ask(name, {"file": file, "offset": offset})
            if answer.fields["missing"]:
                raise FileNotFoundError(file)
            yield answer.data
            if len(answer.data) < CHUNK_BYTES:
                return
            offset += CHUNK_BYTES


def read_chunk(path: Path | str, offset: int) -> bytes | None:
    """None if there is no such file."""
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)
    except FileNotFoundError:
        return None
