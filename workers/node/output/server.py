"""A node's answers to readers of its output."""

from collections.abc import Callable, Container

from ...access.file_transfer import read_chunk
from ...access.output import Attempt
from ...access.rpc import CHUNK_BYTES, RpcRequest, RpcResponse
from .files import STREAMS, OutputFiles


def answer_about_output(
    question: RpcRequest, files: OutputFiles, running: Callable[[], Container[Attempt]]
) -> RpcResponse:
    """A workload's attempts and their sizes, or the next chunk of one attempt's stdout and then of its stderr."""
    if "workload" in question:
        sizes = files.sizes(question["workload"], question["first_task"], question["most_tasks"])
        return RpcResponse({"sizes": [[*attempt[1:], size] for attempt, size in sizes.items()]})
    attempt = Attempt(*question["attempt"])
    goes_on = question["follow"] and attempt in running()  # Before the read, so that its last words aren't missed.
    out, err = (
        read_chunk(files.stem(attempt) + stream, offset) or b""
        for stream, offset in zip(STREAMS, question["offsets"], strict=True)
    )
    more = goes_on or CHUNK_BYTES in (len(out), len(err))
    return RpcResponse({"more": more, "stdout_bytes": len(out)}, out + err, can_wait=goes_on and not (out or err))
