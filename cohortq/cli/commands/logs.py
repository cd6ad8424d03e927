"""`cohortq logs`: what a job wrote."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import click

from ...events.errors import Refused
from ...projections.views.records import FINISHED, WorkloadRecord
from ...projections.views.tasks import task_record
from ...workers.access.output import Attempt, NodeAway, OutputReader, Write
from ...workers.access.views import Views
from ..options import given_cluster, json_option, url_option
from ..render.terminal import exit_with_reader, notice, say_json

LOOK_AGAIN_S = 0.2
NODE_PATIENCE_S = 2.0  # For a node that is just starting, or connecting again.


@click.command("logs")
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@click.option("--index", type=click.IntRange(min=0), metavar="N", help="Only this task of an array.")
@click.option("--attempt", type=click.IntRange(min=1), metavar="N", help="Only this attempt. The first is 1.")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Only this rank of a gang.")
@click.option("-n", "--tail", type=click.IntRange(0, 1 << 53), metavar="N", help="Only the last N lines of each.")
@url_option
@json_option
def logs(
    job: str, follow: bool, index: int | None, attempt: int | None, rank: int | None, tail: int | None, as_json: bool
) -> None:
    """Print a job's stdout to stdout and its stderr to stderr, for each task, attempt and rank in turn.

    Example: cohortq logs -f train
    """
    if follow:
        exit_with_reader()
    link = given_cluster()
    views = Views(link)
    record = views.job_or_task(job)
    if "index" in record and index is not None:
        raise Refused(f"--index: {job} names a task already.")
    index = record.get("index", index)
    _check_choice(record, index, None if follow and record["state"] not in FINISHED else attempt, rank)
    if "caller" in record["submission"].get("program", {}) and not rank:
        notice(f"Job {job} was run with a terminal or stdin, so its output goes only to that command, and isn't kept.")
    elif record["state"] == "pending" and not record["attempts"]:
        notice(f"Job {job} hasn't started yet.")
    with OutputReader(link, NODE_PATIENCE_S, owner=record["submission"].get("owner")) as reader:
        printer = _Printer(reader, index, attempt, rank, {} if as_json else None)
        printer.print_news(record, tail)
        while follow and record["state"] not in FINISHED:
            record = _await_news(views, record)
            printer.print_news(record)
    if printer.kept is not None:
        say_json([_described(*source, *output) for source, output in sorted(printer.kept.items())])
    if record["state"] == "failed" and record["reason"] and not (printer.last or printer.away):
        notice(f"Job {job} failed with no output. {record['reason']}")
    for node, problem in printer.away.items():
        if node in record["nodes"]:
            raise NodeAway(problem)
        notice(f"An earlier attempt's output is missing. {problem}")


def _check_choice(record: WorkloadRecord, index: int | None, attempt: int | None, rank: int | None) -> None:
    submission, job = record["submission"], record["name"] or record["id"]
    if index is not None and not any(index in range(*span) for span in submission.get("array", [[0, 1, 1]])):
        raise Refused(f"--index: job {job} has no task {index}.")
    if attempt is not None and attempt > record["attempts"] and "index" not in record:
        had = f"{record['attempts']} attempt{'s' * (record['attempts'] != 1)}"
        raise Refused(f"--attempt: job {job} has had {had}, so there is no attempt {attempt}.")
    if rank is not None and rank >= len(submission["bundles"]):
        raise Refused(f"--rank: the last rank of job {job} is {len(submission['bundles']) - 1}.")


def _await_news(views: Views, record: WorkloadRecord) -> WorkloadRecord:
    """Wait until there may be more output: briefly if the job runs, and else until its state changes."""
    for newer in views.follow(record["id"], LOOK_AGAIN_S if record["state"] == "running" else None):
        newer = task_record(newer, record.get("index"))
        if (newer["state"], newer["attempts"]) != (record["state"], record["attempts"]):
            return newer
        record = newer
    return record


@dataclass
class _Printer:
    reader: OutputReader
    index: int | None
    attempt: int | None
    rank: int | None
    kept: dict[tuple[Attempt, str], tuple[bytearray, bytearray]] | None  # For JSON, which is printed at the end.
    away: dict[str, str] = field(default_factory=dict)  # Why each node gave nothing when it was last asked.
    last: Attempt | None = None

    def print_news(self, record: WorkloadRecord, last_lines: int | None = None) -> None:
        for attempt, node in sorted(self._unread(record)):
            if self.attempt in (None, attempt.number) and self.rank in (None, attempt.rank):
                self.reader.copy(node, attempt, *self._writers(record, attempt, node), last_lines=last_lines)
                self.last = attempt

    def _writers(self, record: WorkloadRecord, attempt: Attempt, node: str) -> tuple[Write, Write]:
        if self.kept is not None:
            stdout, stderr = self.kept.setdefault((attempt, node), (bytearray(), bytearray()))
            return stdout.extend, stderr.extend
        if attempt != self.last and (heading := _heading(record, attempt)):
            notice(f"==> {heading}, on {node} <==")
        return _writer(sys.stdout.buffer), _writer(sys.stderr.buffer)

    def _unread(self, record: WorkloadRecord) -> Iterator[tuple[Attempt, str]]:
        """The attempts with unread output, and their nodes. A node that doesn't answer is noted and skipped."""
        for node in record["ran_on"]:
            try:
                yield from ((attempt, node) for attempt in self.reader.unread(node, record["id"], self.index))
                self.away.pop(node, None)
            except NodeAway as error:
                self.away[node] = str(error)


def _heading(record: WorkloadRecord, attempt: Attempt) -> str:
    """The index, attempt and rank that tell this output from the rest of the job's. Empty if there is no other."""
    parts = [f"index {attempt.task}"] if "tasks" in record else []
    parts += [f"attempt {attempt.number}"] if max(record["attempts"], attempt.number) > 1 else []
    parts += [f"rank {attempt.rank}"] if len(record["submission"]["bundles"]) > 1 else []
    return ", ".join(parts)


def _writer(stream: BinaryIO) -> Write:
    return lambda chunk: (stream.write(chunk), stream.flush())


def _described(attempt: Attempt, node: str, stdout: bytearray, stderr: bytearray) -> dict[str, object]:
    source = {"index": attempt.task, "attempt": attempt.number, "rank": attempt.rank, "node": node}
    return source | {"stdout": stdout.decode(errors="replace"), "stderr": stderr.decode(errors="replace")}
