"""Sending requests about jobs, or about some tasks of arrays."""

import os
from collections.abc import Sequence

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...projections.views.records import UNFINISHED, WorkloadRecord
from ...slurm.jobs import SlurmJob
from ..requests import RawEvent, ask, for_tasks


def change_jobs(link: Link, changes: Sequence[tuple[RawEvent, WorkloadRecord, list[SlurmJob]]]) -> None:
    """Send each request about those of its record's jobs, and raise if any is refused. Slurm is silent otherwise."""
    requests = []
    for request, record, jobs in changes:
        requests.append(request | {"workload": record["id"], "force": os.getuid() == 0})
        waiting = [range(*span) for job in jobs for span in job.waiting or ()]
        started = [job.record["index"] for job in jobs if "index" in job.record]
        if (
            0
            < len(started) + sum(map(len, waiting))
            < sum(record.get("tasks", {}).get(state, 0) for state in UNFINISHED)
        ):
            if request["type"] == "workload.updated":
                raise Refused(f"Changing only some tasks is not supported. For the whole array, write {record['id']}.")
            requests[-1:] = for_tasks(requests[-1], started + [index for span in waiting for index in span])
    if errors := [receipt["error"] for receipt in ask(link, requests) if "error" in receipt]:
        raise Refused("\n".join(errors))
