"""A node's answers to readers of its output."""

from collections.abc import Callable, Container

from ...access.output import TASKS_IN_ANSWER, Attempt
from ...access.rpc import CHUNK_BYTES, RpcRequest, RpcResponse
from ...guard.output import STREAMS
from ...guard.stream_files import StreamReader
from .files import OutputFiles


def answer_about_output(
    question: RpcRequest,
    files: OutputFiles,
    running: Callable[[], Container[Attempt]],
    is_admin: Callable[[str | None], bool],
) -> RpcResponse:
    """A workload's attempts and their sizes, or the next chunk of one attempt's stdout and then of its stderr.

    A negative offset counts from the stream's end. The question names the job's `owner`, and only that user's folder is
    looked in, so naming another than the true one finds nothing. `last_lines` takes the place of the offsets.
    """
    asker, owner = question["asker"], question.get("owner")
    if asker != owner and not is_admin(asker):
        who = "an admin" if owner is None else f"its owner, {owner!s:.80}, or an admin"
        return RpcResponse({"refused": f"Only {who} may read this job's output, and you are {asker}."})
    if "workload" in question:
        most_tasks = min(question["most_tasks"], TASKS_IN_ANSWER)
        by_attempt = files.sizes(question["workload"], question["first_task"], most_tasks, owner)
        return RpcResponse({"sizes": [[*attempt[1:], size] for attempt, size in by_attempt.items()]})
    attempt = Attempt(*question["attempt"])
    goes_on = question["follow"] and attempt in running()  # Asked before the read, or its last output could be missed.
    chunks, offsets, sizes = [], [], []
    for suffix, offset in zip(STREAMS, question["offsets"], strict=True):
        with StreamReader(files.stem(attempt, owner) + suffix) as stream:
            if question.get("last_lines") is not None:
                offset = stream.start_of_last_lines(question["last_lines"])
            chunk, next_offset = stream.read(offset if offset >= 0 else max(0, stream.size + offset), CHUNK_BYTES)
        chunks.append(chunk)
        offsets.append(next_offset)
        sizes.append(stream.size)
    fields = {"running": goes_on, "stdout_bytes": len(chunks[0]), "offsets": offsets, "sizes": sizes}
    return RpcResponse(fields, b"".join(chunks), can_wait=goes_on and not any(chunks))
