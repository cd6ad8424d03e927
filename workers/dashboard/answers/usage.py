"""The page Usage."""

from collections.abc import Mapping
from functools import lru_cache
from typing import cast

from ....events.errors import Refused
from ....events.values.durations import parse_duration_with_unit
from ....projections.views.used import with_running_use
from ....services.upcoming import UsersTurn
from ...access.history import History
from ...access.running_use import read_running_use
from ..hours import HoursTally
from ..query import Query
from .jobs import listed_job

USUAL_SPAN = "7d"
TURNS_SHOWN = 200
IDLE_AFTER_S = 10.0  # GPUs that rest for less are between two batches.


def hours_held(query: Query) -> Mapping[str, object]:
    """The hours of the time `last` before the moment, which is a duration or `all`."""
    source, last = query.source, query["last"] or USUAL_SPAN
    since = 0 if last == "all" else query.moment.time - parse_duration_with_unit(last)
    return _tally_of(source.history).between(max(since, source.began_at()), query.moment)


@lru_cache(1)
def _tally_of(history: History) -> HoursTally:
    return HoursTally(history)


def list_turns(query: Query) -> dict[str, object]:
    turns = cast(list[UsersTurn], query.source.ask({"about": "turns"}, query.moment))
    found = [
        turn for turn in turns if query.finds([turn["user"], turn["queue"], turn["next"] and turn["next"]["name"]])
    ]
    found.sort(key=lambda turn: turn["place"] is None)
    return {"turns": sorted(found[:TURNS_SHOWN], key=lambda turn: turn["queue"]), "total": len(found)}


def idle_gpus(query: Query) -> dict[str, object]:
    """The running jobs of which some task leaves its GPUs idle, the longest first."""
    if not ((link := query.source.link) and query.moment.is_latest):
        raise Refused("What running jobs use is not in the log, so only a live cluster's present has it.")
    with query.source.views(query.moment) as views:
        running = read_running_use(link, (node["name"] for node in views.nodes() if node["gpus"]))
        idle = [task for task in running if (task["gpu_idle_s"] or 0) >= IDLE_AFTER_S]
        records = views.records(list({task["workload"] for task in idle}))
    jobs = []
    for record in sorted((with_running_use(each, idle) for each in records), key=lambda it: -it.get("gpu_idle_s", 0)):
        tasks = {(task["grant"], task["rank"]) for task in idle}
        runs = [run for run in record["open_runs"].values() if (run["grant"], run.get("rank")) in tasks]
        if runs and query.finds([record["id"], record["name"], record["user"], record["queue"], *record["nodes"]]):
            jobs.append(listed_job(record) | {"idle_gpus": sum(len(run.get("devices", ())) for run in runs)})
    return {"jobs": jobs, "measured": any(task["gpu_idle_s"] is not None for task in running)}
