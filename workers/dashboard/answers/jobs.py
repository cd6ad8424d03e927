"""The page Jobs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

from ....events.errors import unknown
from ....events.ids import WorkloadId
from ....projections.views.records import FINISHED, UNFINISHED, WorkloadRecord, WorkloadState, has_labels
from ....projections.views.text import described
from ....services.forecast.estimates import Forecast, estimate_for
from ...access.history.history import collector_paused
from ..query import Query

JOBS_SHOWN = 200
_RECORDS_IN_READ = 2000
_STATES = (*UNFINISHED, *FINISHED)


def select_jobs(query: Query) -> dict[str, object]:
    """The newest jobs that match, and how many do in each state.

    `unlisted` counts the finished jobs whose records were dropped. Without filters, the counts include them.
    """
    states = [state for state in _STATES if query["state"] in ("", state)]
    if not states:
        raise unknown("state", query["state"], _STATES)
    (counts, unlisted), queues = job_counts(query), query.queues
    found: list[WorkloadRecord] = []
    with query.source.jobs(query.moment) as jobs, collector_paused():
        if query.words or query.labels:  # Neither has an index, so each record is read.
            ids, matches = jobs.ids(_STATES, queues, query.user)[0], Counter[WorkloadState]()
            for start in range(0, len(ids), _RECORDS_IN_READ):
                for record in jobs.records(ids[start : start + _RECORDS_IN_READ]):
                    if has_labels(record["submission"].get("labels"), query.labels) and query.finds(_texts(record)):
                        matches[record["state"]] += 1
                        if record["state"] in states and len(found) < JOBS_SHOWN:
                            found.append(record)
            counts = {state: matches[state] for state in _STATES}
        else:
            found = jobs.records(jobs.ids(states, queues, query.user, JOBS_SHOWN)[0])
        shown = list(map(listed_job, found))
    return {"jobs": shown, "counts": counts, "total": sum(counts[state] for state in states), "unlisted": unlisted}


def job_counts(query: Query) -> tuple[dict[WorkloadState, int], int]:
    """How many jobs of the chosen queue and user are in each state, and how many of all jobs have no record."""

    def listed(queues: Sequence[str], user: str | None) -> dict[WorkloadState, int]:
        return {state: jobs.ids([state], queues, user, 1)[1] for state in _STATES}

    queues, outcomes = query.queues, query.source.outcomes(query.moment)
    with query.source.jobs(query.moment) as jobs:
        everyones = listed((), None)
        true = {state: max(count, outcomes[state]) for state, count in everyones.items()}
        counts = listed(queues, query.user) if queues or query.user else true
    return counts, sum(true.values()) - sum(everyones.values())


def expected_starts(query: Query) -> dict[str, object]:
    """What `list --start` says of the waiting jobs whose ids are in `jobs`."""
    jobs = query["jobs"].split()[:JOBS_SHOWN]
    forecast = cast(Forecast, query.source.ask({"about": "forecast", "jobs": jobs}, query.moment))
    return {"starts": {job: estimate_for(forecast, WorkloadId(job)) for job in jobs}}


def listed_job(record: WorkloadRecord) -> dict[str, object]:
    """A job as `list --json` has it, less the parts that can be long and that no list shows."""
    return described(record) | {"runs": [], "bundles": [], "dependencies": [], "after": []}


def texts_of_name(record: WorkloadRecord) -> Iterator[str | None]:
    """What a page may show in order to say which job this is."""
    program = record["submission"].get("program", {})
    yield from (record["id"], record["name"], record["user"], program.get("function"), *program.get("command", ()))


def _texts(record: WorkloadRecord) -> Iterator[str | None]:
    yield from texts_of_name(record)
    yield from (record["queue"], record["state"], record["reason"], *record["nodes"])
    yield record["kind"] if record["kind"] != "command" else None
    yield f"exit code {record['exit_code']}" if record["exit_code"] else None
    yield from (f"{key}={value}" for key, value in record["submission"].get("labels", {}).items())
    yield from (state for state in ("failed", "cancelled") if record.get("tasks", {}).get(state))
    if wait := record.get("waits"):
        yield from (wait["reason"], wait["text"])
