"""`squeue`: the jobs that wait or run."""

import os
import time
from collections.abc import Callable

from ...events.errors import Refused
from ...slurm import INVALID_JOB
from ...slurm.columns import chosen_columns, columns_by_name, sort_rows, table_lines
from ...slurm.command_line import Option, OptionTable, SlurmOptions
from ...slurm.job_fields import JOB_FIELDS, JobField, Style
from ...slurm.jobs import ACTIVE_STATES, STATES, SlurmJob, parse_job_ids, parse_states
from ...slurm.notation import parse_count
from ...workers.access.views import Views
from ..render.terminal import say
from .lookup import chosen_jobs, chosen_records, is_recent, known_jobs, open_views
from .usage import read_arguments

_OPTIONS = OptionTable(
    Option("--help --usage"),
    Option("-V --version"),
    Option("-j --jobs="),
    Option("-u --user --users="),
    Option("--me"),
    Option("-p --partition --partitions="),
    Option("-t --states=", parse_states),
    Option("-n --name="),
    Option("-A --account --accounts="),
    Option("-q --qos="),
    Option("-w --nodelist --nodes="),
    Option("-M --clusters="),
    Option("-a --all"),
    Option("-r --array"),
    Option("-h --noheader"),
    Option("-l --long"),
    Option("--start"),
    Option("-o --format="),
    Option("-O --Format="),
    Option("--noconvert"),
    Option("-S --sort="),
    Option("-i --iterate=", parse_count),
    Option("-s --steps[=]", lacking="cohortq keeps no record of a job's steps."),
    Option("--json --yaml", lacking="Use `cohortq list --json`."),
)
_FORMATS = {
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}
_USUAL_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"


def squeue(words: list[str]) -> int:
    options, others = read_arguments("squeue [OPTION…] [JOB,…]", _OPTIONS, words)
    if others:
        options["jobs"] = ",".join(others)
    if not options.keys() & {"format", "Format", *_FORMATS}:
        variables = {"format": "SQUEUE_FORMAT", "Format": "SQUEUE_FORMAT2"}
        options |= {name: os.environ[variable] for name, variable in variables.items() if os.environ.get(variable)}
    views = open_views(options)
    while True:
        _print_jobs(views, options)
        if "iterate" not in options:
            return 0
        say("")
        time.sleep(int(options["iterate"]))


def _print_jobs(views: Views, options: SlurmOptions) -> None:
    style = Style("(null)", "N/A", brief_clocks=True, unit="M" if "noconvert" in options else None)

    def text_of(field: JobField) -> Callable[[SlurmJob], str]:
        return lambda job: style.text(field.value(job))

    known = columns_by_name((field.squeue, text_of(field)) for field in JOB_FIELDS)
    columns = chosen_columns(
        options, next((_FORMATS[each] for each in _FORMATS if each in options), _USUAL_FORMAT), known
    )
    jobs = _jobs(views, options)
    if "start" in options or any(column.heading == "START_TIME" for column in columns):
        _add_expected_starts(views, jobs)
    jobs.sort(key=lambda job: (job.record["queue"], list(STATES).index(job.state)))
    if order := options.get("sort") or os.environ.get("SQUEUE_SORT"):
        sort_rows(jobs, order, known)
    lines = [f"CLUSTER: {views.link.keys.cluster}"] if "clusters" in options else []
    if options.keys() & {"long", "iterate"} and "noheader" not in options:
        lines.append(time.strftime("%a %b %d %H:%M:%S %Y"))
    if lines := [*lines, *table_lines(columns, jobs, options)]:
        say("\n".join(lines))


def _jobs(views: Views, options: SlurmOptions) -> list[SlurmJob]:
    usual_states = {"PENDING"} if "start" in options else ACTIVE_STATES
    states = parse_states(options["states"]) if "states" in options else usual_states
    ids = parse_job_ids(options.get("jobs", ""))
    if len(ids) == 1 and not any(is_recent(record) for _, record in known_jobs(views, ids)):
        raise Refused(INVALID_JOB)
    found = chosen_records(views, options, states, ids)
    return [job for each, record in found if is_recent(record) for job in chosen_jobs(each, record, options, states)]


def _add_expected_starts(views: Views, jobs: list[SlurmJob]) -> None:
    from ..render.expected_start import estimates_of

    waiting = [job for job in jobs if job.state == "PENDING"]
    estimates = estimates_of(views.link, [job.record for job in waiting])
    for job in waiting:
        job.expected_start = estimates[job.record["id"]]["expected_start"]
