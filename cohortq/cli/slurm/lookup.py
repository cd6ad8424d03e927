"""Finding the jobs that a command's ids and filters name."""

import pwd
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from ...events.values.arrays import task_of_number
from ...events.values.hostlists import parse_hostlist
from ...projections.views.records import FINISHED, UNFINISHED, WorkloadRecord
from ...slurm.command_line import SlurmOptions, comma_list
from ...slurm.jobs import ACTIVE_STATES, MIN_JOB_AGE_S, JobId, SlurmJob, slurm_jobs
from ...slurm.submission import check_clusters
from ...workers.access.views import Views
from ..options import given_cluster


def open_views(options: SlurmOptions) -> Views:
    """The views, caught up. A local cluster is started if need be, as tools ask long after it has gone idle."""
    check_clusters(options)
    views = Views(given_cluster(start=True))
    views.catch_up()
    return views


def known_jobs(views: Views, ids: Sequence[JobId]) -> list[tuple[JobId, WorkloadRecord]]:
    """The ids that name a job, each with its record. A task's own number becomes its array's id and its index."""
    arrays = {each.job: task_of_number(int(each.job)) for each in ids}
    asked = [*arrays, *{array for array, _ in arrays.values()}]
    records: dict[str, WorkloadRecord] = {record["id"]: record for record in views.records(asked)}
    found = []
    for each in {repr(each): each for each in ids}.values():  # Tools repeat a lone id, to avoid the error for one.
        array, index = arrays[each.job]
        if each.job not in records and "tasks" in records.get(array, ()):
            each = JobId(array, [[index, index + 1, 1]], each.step)
        if each.job in records:
            found.append((each, records[each.job]))
    return found


def is_recent(record: WorkloadRecord) -> bool:
    """Whether Slurm's controller would still know the job."""
    return record["ended_at"] is None or record["ended_at"] > time.time() - MIN_JOB_AGE_S


def chosen_records(
    views: Views, options: SlurmOptions, states: Collection[str], ids: Sequence[JobId]
) -> list[tuple[JobId, WorkloadRecord]]:
    """The jobs that have these ids, or with none, may be in these states, if they pass the filters of the options."""
    users = [views.link.user] if "me" in options else list(map(_user_name, comma_list(options.get("user", ""))))
    queues = comma_list(options.get("partition", ""))
    if ids:
        found = known_jobs(views, ids)
    else:
        kept = UNFINISHED if ACTIVE_STATES.issuperset(states) else UNFINISHED + FINISHED
        records, _ = views.workloads(kept, queues=queues, user=users[0] if len(users) == 1 else None)
        found = [(JobId(record["id"]), record) for record in records]
    return [
        (each, record)
        for each, record in found
        if (not users or record["user"] in users) and (not queues or record["queue"] in queues)
    ]


def chosen_jobs(
    each: JobId, record: WorkloadRecord, options: SlurmOptions, states: Collection[str]
) -> Iterator[SlurmJob]:
    """Those of a record's jobs that are in these states, and have the name, account, QOS and nodes asked for."""
    whole = SlurmJob(record)
    has = {"name": whole.name, "account": whole.labels.get("account"), "qos": whole.labels.get("qos")}
    if all(has[name] in comma_list(options[name]) for name in has.keys() & options.keys()):
        nodes = set(parse_hostlist(options.get("nodelist", "")))
        jobs = slurm_jobs(record, states, each.spans, each_task="array" in options)
        yield from (job for job in jobs if not nodes or not nodes.isdisjoint(job.nodes))


def _user_name(written: str) -> str:
    with suppress(KeyError, ValueError, OverflowError):
        return pwd.getpwuid(int(written)).pw_name
    return written
