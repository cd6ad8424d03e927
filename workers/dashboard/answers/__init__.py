"""The JSON behind the pages, with a module for each. `/api/NAME` is answered by the function of that name here."""

from collections.abc import Callable, Mapping

from ..query import Query
from . import job, jobs, nodes, queues, timeline, usage


def _moment(query: Query) -> dict[str, object]:
    """The moment that is shown, with the text that names it in an address, and the times that the slider reaches."""
    source, (when, seq, seconds) = query.source, query.moment
    at = "" if query.moment.is_latest else str(seq) if when.seq == seq else f"@{seconds:.6f}".rstrip("0").rstrip(".")
    return {"at": at, "seq": seq, "first": source.began_at(), "last": source.latest().time}


ANSWERS: dict[str, Callable[[Query], Mapping[str, object]]] = {
    "moment": _moment,
    "queues": queues.list_queues,
    "quota_history": queues.quota_history,
    "nodes": nodes.list_nodes,
    "timeline": timeline.list_bars,
    "upcoming": timeline.what_comes_next,
    "jobs": jobs.select_jobs,
    "starts": jobs.expected_starts,
    "job": job.show_job,
    "why": job.explain_job,
    "runs": job.list_runs,
    "events": job.list_events,
    "output": job.read_output,
    "hours": usage.hours_held,
    "turns": usage.list_turns,
    "idle": usage.idle_gpus,
}
