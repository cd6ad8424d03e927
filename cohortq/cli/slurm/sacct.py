"""`sacct`: the jobs of a period, with how they ended and what they used."""

import os
import time
from collections.abc import Iterator
from copy import copy
from math import inf
from typing import NamedTuple

from ...events.errors import Refused, suggestion
from ...slurm.command_line import Option, OptionTable, SlurmOptions, comma_list
from ...slurm.job_fields import JOB_FIELDS, JobField, Style
from ...slurm.jobs import STATES, SlurmJob, parse_job_ids, parse_states
from ...slurm.notation import one_of, parse_integer, parse_moment
from ...workers.access.views import Views
from ..render.terminal import say
from .lookup import chosen_jobs, chosen_records, open_views
from .usage import read_arguments

_OPTIONS = OptionTable(
    Option("-h --help --usage"),
    Option("-V --version"),
    Option("-j --jobs=", repeats=True),
    Option("-u --user --uid=", repeats=True),
    Option("-a --allusers"),
    Option("-r --partition=", repeats=True),
    Option("-s --state=", parse_states, repeats=True),
    Option("--name=", repeats=True),
    Option("-A --account --accounts=", repeats=True),
    Option("-q --qos=", repeats=True),
    Option("-N --nodelist="),
    Option("-M --clusters="),
    Option("-L --allclusters"),
    Option("-S --starttime=", lambda written: parse_moment(written, time.time())),
    Option("-E --endtime=", lambda written: parse_moment(written, time.time())),
    Option("-X --allocations"),
    Option("--array"),
    Option("-o --format --fields=", repeats=True),
    Option("-b --brief"),
    Option("-l --long"),
    Option("-e --helpformat"),
    Option("-n --noheader"),
    Option("-p --parsable"),
    Option("-P --parsable2"),
    Option("--delimiter="),
    Option("--units=", one_of(*"kmgtp")),
    Option("--noconvert"),
    Option("-D --duplicates", lacking="`cohortq show` lists a job's earlier attempts."),
    Option("--json --yaml", lacking="Use `cohortq list --all --json`."),
)
_USUAL_FORMAT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_FORMATS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES",
}
_FIELDS = {name: field for field in JOB_FIELDS for name in field.sacct.split()[1:]}


class _Column(NamedTuple):
    heading: str
    field: JobField
    width: int  # Negative if it is aligned left.


def sacct(words: list[str]) -> int:
    options, _ = read_arguments("sacct [OPTION…]", _OPTIONS, words)
    if "helpformat" in options:
        say("\n".join(sorted(_FIELDS)))
        return 0
    written = [_FORMATS[each] for each in _FORMATS if each in options] + [options.get("format", "")]
    names = comma_list(",".join(written)) or comma_list(os.environ.get("SACCT_FORMAT") or _USUAL_FORMAT)
    columns = list(map(_column, names))
    views = open_views(options)
    style = Style("", "Unknown", unit=options.get("units", "").upper() or None)
    if "noheader" not in options:
        say(_line([column.heading for column in columns], columns, options, cut_mark=""))
        if not options.keys() & {"parsable", "parsable2"}:
            say(_line(["-" * abs(column.width) for column in columns], columns, options))
    for job in _jobs(views, options):
        values = (field.value(job) if field.of_step or not job.is_step else None for _, field, _ in columns)
        say(_line(list(map(style.text, values)), columns, options))
    return 0


def _column(written: str) -> _Column:
    """Read `JobName%30`. As in Slurm, the start of a name will do."""
    start, _, width = written.lower().partition("%")
    names = sorted((name for name in _FIELDS if start and name.lower().startswith(start)), key=len)
    if not names:
        raise Refused(f'Invalid field requested: "{written[:80]}".{suggestion(written, _FIELDS, 0.7)}')
    field = _FIELDS[names[0]]
    return _Column(names[0], field, min(parse_integer(width or field.sacct.split()[0]), 9999, key=abs))


def _line(texts: list[str], columns: list[_Column], options: SlurmOptions, cut_mark: str = "+") -> str:
    delimiter = options.get("delimiter", "|")
    if "parsable2" in options:
        return delimiter.join(texts)
    if "parsable" in options:
        return delimiter.join(texts) + delimiter
    cells = []
    for text, (_, _, width) in zip(texts, columns, strict=True):
        if width and len(text) > abs(width):
            text = text[: abs(width) - len(cut_mark)] + cut_mark
        cells.append(f"{text.rjust(width) if width > 0 else text.ljust(-width)} ")
    return "".join(cells)


def _jobs(views: Views, options: SlurmOptions) -> Iterator[SlurmJob]:
    """The lines to show. With no ids and no --starttime, they are of the user's jobs since midnight."""
    ids, now = parse_job_ids(options.get("jobs", "")), time.time()
    if not (ids or options.keys() & {"user", "allusers"} or os.getuid() == 0):
        options = options | {"me": ""}
    states = parse_states(options["state"]) if "state" in options else set(STATES)
    since = parse_moment(options.get("starttime", "today"), now) if "starttime" in options or not ids else -inf
    until = parse_moment(options["endtime"], now) if "endtime" in options else inf
    found = chosen_records(views, options, states, ids)
    for each, record in sorted(found, key=lambda pair: int(pair[0].job)):
        if int(record["submitted_at"]) > until or (record["ended_at"] or inf) < since:
            continue
        for job in chosen_jobs(each, record, options, states):
            if each.step is None:
                yield job
            if "batch" in job.program and job.runs and "allocations" not in options and each.step in (None, "batch"):
                step = copy(job)
                step.is_step = True
                yield step
