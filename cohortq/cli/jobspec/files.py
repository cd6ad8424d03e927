"""Files of the short form: quotas to apply, and jobs to submit."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from ...events.errors import Refused
from ...events.files.documents import Document, source_name
from ...events.files.manifests import quotas_in
from ...events.files.sections import validated
from ...events.requests import Submit
from ...events.values.arrays import find_task, job_part
from ...events.values.fields import BadField
from ..render.terminal import notice
from ..requests import RawEvent
from .flags import AFTER_FIELDS, TYPED_FIELDS, JobFlags
from .variables import check_settable, is_gang


class FileJob(NamedTuple):
    request: RawEvent
    checked: Submit
    document: Document
    number: int  # Its place in the document's `jobs`.

    def refusal(self, problem: str, *field: str | int) -> Refused:
        return self.document.refusal(BadField(("jobs", self.number, *field), problem))


def read_job_file(file: str, documents: list[Document], flags: JobFlags) -> tuple[list[RawEvent], list[FileJob]]:
    """The event that applies the file's quotas, if it has any, and its jobs, each after those that it waits for."""
    jobs = [job for document in documents for job in _jobs_in(document, flags)]
    quotas, _ = quotas_in(documents)
    if not jobs:
        raise Refused(f"{source_name(file)} has no `jobs`. To set quotas only, use `cohortq apply`.")
    manifests = [_without_jobs(document.value) for document in documents]
    return [{"type": "quotas.applied", "manifests": manifests}] if quotas else [], _in_order(jobs)


def _without_jobs(value: object) -> object:
    return {key: value[key] for key in value if key != "jobs"} if isinstance(value, dict) else value


def _jobs_in(document: Document, flags: JobFlags) -> list[FileJob]:
    with document.blamed():
        if isinstance(document.value, str):
            raise Refused("this is not a file of jobs. To run it as a command, put -- before it.")
        listed = document.value.get("jobs") if isinstance(document.value, dict) else None
        if not isinstance(listed, list | None):
            raise BadField(("jobs",), "it must be a list of jobs.")
        jobs = []
        for number, written in enumerate(listed or ()):
            try:
                jobs.append(FileJob(*_read_job(written, flags), document, number))
            except BadField as error:
                raise error.within(("jobs", number)) from None
        for field in dict.fromkeys(field for job in listed or () for field in job if job[field] is None):
            notice(f"A job's {field} is left empty in {document.source}, which counts as not set.")
        return jobs


def _read_job(written: RawEvent, flags: JobFlags) -> tuple[RawEvent, Submit]:
    """The event that submits a file's job, and the job as the file alone has it."""
    given = written
    if isinstance(written, dict):  # Anything else is refused below, and so is an unknown field, even an empty one.
        given = {key: value for key, value in written.items() if value is not None or key not in Submit.model_fields}
    checked = validated(Submit, given)
    given |= checked.model_dump(include={"chdir", "replicas"}, exclude_none=True)  # As text and as a number.
    for field, parse in TYPED_FIELDS.items():
        if field in given:
            with _in_field(field):
                parse(str(given[field]))
    with _in_field("env"):
        check_settable(checked.env or {}, gang=is_gang(given | flags.fields))
    return flags.request(given), checked


@contextmanager
def _in_field(field: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise BadField((field,), str(error)) from None


def _awaited(job: Submit) -> Iterator[tuple[str, str]]:
    """Each job or task that a job waits for, after the field that names it."""
    for field in AFTER_FIELDS:
        yield from ((field, written) for written in getattr(job, field) or ())
    for jobs in (job.after_by_index or {}).values():
        yield from (("after_by_index", written) for written in jobs)


def _in_order(jobs: list[FileJob]) -> list[FileJob]:
    """Sort jobs so that each follows those that it waits for, and otherwise keep the file's order.

    A name in `after` means the latest job of that name, so submitted too early, a job would wait for an older one.
    """
    named: dict[str | None, list[int]] = {}
    for place, job in enumerate(jobs):
        named.setdefault(job.checked.name, []).append(place)
        if job.checked.user and job.checked.name:
            named.setdefault(f"{job.checked.user}/{job.checked.name}", []).append(place)
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for place, job in enumerate(jobs):
        sorter.add(place)
        for field, written in _awaited(job.checked):
            task = None if written in named else find_task(written, named.get)
            name, places = (job_part(written), task[0]) if task else (written, named.get(written, []))
            if len(places) > 1:
                raise job.refusal(f"{len(places)} jobs in this file are named {name!r}.", field)
            sorter.add(place, *places)
    try:
        sorter.prepare()
    except CycleError as error:
        circle = [jobs[place] for place in reversed(error.args[1])]
        names = " waits for ".join(str(job.checked.name) for job in circle)
        field, _ = next(_awaited(circle[0].checked))
        raise circle[0].refusal(f"{names}, so none could start.", field) from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        ordered.append(jobs[first := heapq.heappop(ready)])
        sorter.done(first)
    return ordered
