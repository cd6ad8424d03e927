"""`scancel`: cancelling or signalling jobs."""

from ...events.errors import Refused
from ...events.signals import TO_SRUN, parse_signal_name
from ...projections.views.records import WorkloadRecord
from ...slurm import INVALID_JOB
from ...slurm.command_line import Option, OptionTable, SlurmOptions
from ...slurm.jobs import ACTIVE_STATES, JobId, SlurmJob, parse_job_ids, parse_states
from ..render.terminal import notice
from ..requests import RawEvent
from .changes import change_jobs
from .lookup import chosen_jobs, chosen_records, open_views
from .usage import read_arguments

_FILTERS = (
    Option("-u --user="),
    Option("--me"),
    Option("-n --name --jobname="),
    Option("-p --partition="),
    Option("-t --state=", parse_states),
    Option("-A --account="),
    Option("-q --qos="),
    Option("-w --nodelist="),
)
_OPTIONS = OptionTable(
    *_FILTERS,
    Option("--help --usage"),
    Option("-V --version"),
    Option("-M --clusters="),
    Option("-s --signal=", parse_signal_name),
    Option("-b --batch"),
    Option("-f --full"),
    Option("-Q --quiet"),
    Option("-v --verbose"),
)


def scancel(words: list[str]) -> int:
    options, others = read_arguments("scancel [OPTION…] [JOB…]", _OPTIONS, words)
    ids = parse_job_ids(" ".join(others))
    if not ids and not any(options.get(each.name) or each.name == "me" in options for each in _FILTERS):
        raise Refused("No job identification provided")
    if steps := [each.step for each in ids if each.step not in (None, "batch")]:
        raise Refused(f"A step, such as .{steps[0]}, is not supported. Name the job, or end the step's srun.")
    request = _request(options)
    states = parse_states(options["state"]) & ACTIVE_STATES if "state" in options else ACTIVE_STATES
    if "signal" in request:
        states &= {"RUNNING"}
    views = open_views(options)
    if not ids and "user" not in options:
        options["me"] = ""
    found = chosen_records(views, options, states, ids)
    chosen = [(record, jobs) for each, record in found if (jobs := list(chosen_jobs(each, record, options, states)))]
    if "signal" in request and ids and not chosen and "quiet" not in options:
        raise Refused(f"{_no_such_job(ids[0].job)}, as it doesn't run")
    # The latest first, or a job would start because the one that it waits for was cancelled before it.
    chosen.sort(key=lambda pair: -int(pair[0]["id"]))
    to_script = bool(options.keys() & {"batch", "full"}) or any(each.step for each in ids)
    change_jobs(views.link, [(_addressed(request, record, to_script), record, jobs) for record, jobs in chosen])
    if "verbose" in options:
        _tell(request, ids, chosen)
    return 0


def _tell(request: RawEvent, ids: list[JobId], chosen: list[tuple[WorkloadRecord, list[SlurmJob]]]) -> None:
    """Say what was done to which jobs, and which ids named none. As in Slurm, that is no failure."""
    done = f"Signal {request['signal']} to" if "signal" in request else "Terminating"
    whole = {each.job for each in ids if each.spans is None}
    for record, jobs in chosen:
        for name in [record["id"]] if record["id"] in whole else [job.id for job in jobs]:
            notice(f"scancel: {done} job {name}")
    found = {name for record, jobs in chosen for name in (record["id"], *(str(job.number) for job in jobs))}
    for name in sorted({each.job for each in ids} - found):
        notice(f"scancel: error: {_no_such_job(name)}")


def _no_such_job(name: str) -> str:
    return f"Kill job error on job id {name}: {INVALID_JOB}"


def _request(options: SlurmOptions) -> RawEvent:
    if (name := parse_signal_name(options.get("signal", "KILL"))) == "KILL":
        return {"type": "workload.cancelled"}
    return {"type": "workload.signalled", "signal": name, "all_processes": "full" in options}


def _addressed(request: RawEvent, record: WorkloadRecord, to_script: bool) -> RawEvent:
    """As in Slurm, a signal for a batch script goes to what it runs with srun, unless it is meant for the script."""
    program = record["submission"].get("program", {})
    if "signal" in request and not to_script and "batch" in program and "script" in program.get("env_parts", ()):
        return request | {"signal": TO_SRUN + request["signal"]}
    return request
