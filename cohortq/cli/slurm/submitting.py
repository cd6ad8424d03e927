"""What `sbatch` and `srun` do alike in order to submit a job."""

import os

from ...events.errors import Refused
from ...events.values.hostlists import format_hostlist
from ...slurm.command_line import OptionTable, SlurmOptions
from ...slurm.notation import format_moment
from ...workers.access.submitter import is_utf8, portable_environment
from ..jobspec.batch import batch_request
from ..jobspec.flags import JobFlags
from ..jobspec.spec import JobSpec
from ..options import given_cluster
from ..render.terminal import notice
from ..requests import RawEvent


def check_words(words: list[str]) -> None:
    if garbled := [word for word in words if not is_utf8(word)]:
        raise Refused(f"The argument {os.fsencode(garbled[0])!r:.200} is not UTF-8, and a job's arguments must be.")


def tell_of_needless(program: str, table: OptionTable, options: SlurmOptions) -> None:
    for text in [] if "quiet" in options else table.notices(options):
        notice(f"{program}: {text}")


def job_spec(options: SlurmOptions, program: RawEvent) -> JobSpec:
    request = batch_request(options, program, JobFlags({}, portable_environment()))
    return JobSpec([], [request], lambda _, error: Refused(f"Job submission failed: {error}"), from_file=False)


def tell_start(program: str, spec: JobSpec) -> int:
    """Answer --test-only, and return the exit code."""
    rehearsal = spec.rehearse(given_cluster(start=True), with_waits=True)
    job = rehearsal["receipts"][0]["workload"]
    if failed := [ended for ended in rehearsal["failed"] if ended["workload"] == job]:
        raise Refused(f"The job would fail. {failed[0].get('reason')}")
    if not (waits := rehearsal["waiting"].get(job)):
        spots = [
            spot for admitted in rehearsal["admitted"] if admitted["workload"] == job for spot in admitted["spots"]
        ]
        where = f" on nodes {format_hostlist(dict.fromkeys(spot['node'] for spot in spots))}"
        notice(f"{program}: Job {job} to start at {format_moment(rehearsal['time'])}{where}")
    elif start := waits["expected_start"]:
        notice(f"{program}: Job {job} to start at {format_moment(start)}. {waits['text']}")
    else:
        notice(f"{program}: Job {job} would wait. {waits['text']} {waits['estimate']}")
    return 0
