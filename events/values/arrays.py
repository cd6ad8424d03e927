"""An array's indexes, in Slurm's notation: `0-499%8`, `1,3,10-20:2`, and `sweep[7]` or `sweep_7` for one task."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeVar

from .. import limits
from ..errors import Refused

T = TypeVar("T")

Span = list[int]  # The start, stop and step of a `range`.

NUMBERED_INDEXES = 10**7  # Only an index below this has a `task_number`.
_PORTS = 10_000  # Programs make a port of the last four digits of Slurm's job id.
_PORT_STRIDE = 6181  # Coprime to `_PORTS` and near its golden section, so near job ids are shifted far apart.

_SPAN = re.compile(r"([0-9]{1,15})(?:-([0-9]{1,15})(?::([1-9][0-9]{0,14}))?)?")
_TASK = re.compile(r"(.+)(?:\[([0-9]{1,15})\]|_([0-9]{1,15}))", re.DOTALL)
_THOUSANDS_COMMA = re.compile(r"(?<![0-9])[1-9][0-9]{0,2},0[0-9]{2}(?![0-9])")


def parse_array(written: str) -> tuple[list[Span], int | None]:
    """Read an array as its spans, in rising order, and the number of tasks that may run at once."""
    if re.search(r"[0-9]\s+[0-9]", written):
        with_commas = ",".join(written.replace(",", " ").split())
        raise Refused(f"{written[:80]!r} has a space between digits. For several indexes, write {with_commas[:80]}.")
    if number := _THOUSANDS_COMMA.search(written):
        raise Refused(f"{number[0]} would be two indexes. For one number, write {number[0].replace(',', '')}.")
    listed, percent, throttle = "".join(written.split()).partition("%")
    matches = [match for part in listed.split(",") if (match := _SPAN.fullmatch(part))]
    if len(matches) != listed.count(",") + 1 or (percent and not re.fullmatch(r"[1-9][0-9]{0,8}", throttle)):
        raise Refused(
            f"{written[:80]!r} is not an array. Write such as 0-499, 1,3,5, 0-90:10, or 0-499%8 for 8 at once."
        )
    spans = sorted([int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)] for match in matches)
    for start, stop, _ in spans:
        if stop <= start:
            raise Refused(f"The array's range {start}-{stop - 1} ends before it starts.")
    for before, after in pairwise(spans):
        if after[0] <= range(*before)[-1]:
            raise Refused(f"The array's ranges overlap at {after[0]}.")
    if (tasks := count_tasks(spans)) > limits.ARRAY_TASKS:
        raise Refused(f"The array has {tasks:,} tasks, and the limit is {limits.ARRAY_TASKS:,}.")
    return spans, int(throttle) if percent else None


def count_tasks(spans: list[Span]) -> int:
    return sum(len(range(*span)) for span in spans)


def task_number(job: str, index: int) -> int:
    """One number for a task of an array, as Slurm's job id and `%j` must be: the job's id, and seven digits more.

    Those are the index, shifted for each job. Otherwise the first tasks of all arrays would take the same port.
    """
    return _with_port_shifted(int(job) * NUMBERED_INDEXES + index, int(job))


def task_of_number(number: int) -> tuple[str, int]:
    """The job and the index that have this `task_number`."""
    job = number // NUMBERED_INDEXES
    return str(job), _with_port_shifted(number, -job) % NUMBERED_INDEXES


def _with_port_shifted(number: int, strides: int) -> int:
    return number - number % _PORTS + (number + strides * _PORT_STRIDE) % _PORTS


def find_task(written: str, find_job: Callable[[str], T | None]) -> tuple[T, int] | None:
    """The job and the index that `JOB[7]` or `JOB_7` names. Ask only if no job has that whole text for its name."""
    if (match := _TASK.fullmatch(written)) and (job := find_job(match[1])) is not None:
        return job, int(match[2] or match[3])
    return None


def job_part(task: str) -> str:
    """The JOB of `JOB[7]` or `JOB_7`."""
    return task[: max(task.rfind("["), task.rfind("_"))]


def check_index(label: str, spans: Iterable[Span] | None, index: int) -> None:
    """Refuse an index that a job lacks. `spans` is None for a job that is no array."""
    if spans is None:
        raise Refused(f"There is no task {index} of {label}, which is not an array.")
    if not any(index in range(*span) for span in spans):
        raise Refused(f"There is no task {index} of {label}.")


def named_index(written: str, spans: Iterable[Span] | None, index: int) -> int | None:
    """The checked index of `JOB[7]` or `JOB_7`, or None for `JOB[0]` of a job that is no array, which is that job.

    A Python call has the index 0 whether or not others joined it in an array. `JOB_0` may be a mistyped name.
    """
    if spans is None and written.endswith("[0]"):
        return None
    check_index(job_part(written), spans, index)
    return index


def not_for_one_task(written: str) -> Refused:
    """The refusal of `JOB[7]` where only a whole job makes sense."""
    return Refused(
        f"{written} is one task, and this works only on a whole job. For the array, write {job_part(written)}."
    )
