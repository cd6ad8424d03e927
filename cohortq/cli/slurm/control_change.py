"""The commands of `scontrol` that change jobs and nodes."""

from ...events.errors import Refused
from ...events.values.durations import split_sign
from ...events.values.hostlists import parse_hostlist
from ...projections.views.records import WorkloadRecord
from ...slurm import INVALID_JOB
from ...slurm.command_line import SlurmOptions
from ...slurm.jobs import ACTIVE_STATES, SlurmJob, parse_job_ids
from ...slurm.notation import parse_integer, parse_time_limit
from ...workers.access.locate import led_clusters
from ...workers.access.views import Views
from ..render.terminal import say
from ..requests import RawEvent, demand
from .changes import change_jobs
from .lookup import chosen_jobs, known_jobs, open_views

_HOLD: RawEvent = {"type": "workload.updated", "held": True}
_REQUEUE: RawEvent = {"type": "workload.requeued"}
_REQUESTS: dict[str, list[RawEvent]] = {
    "hold": [_HOLD],
    "uhold": [_HOLD | {"owner_may_release": True}],
    "release": [_HOLD | {"held": False}],
    "requeue": [_REQUEUE],
    "requeuehold": [_HOLD, _REQUEUE],
}
_NODE_REQUESTS: dict[str, RawEvent] = {
    "drain": {"type": "node.cordoned"},
    "down": {"type": "node.cordoned", "drain": True},
    **{state: {"type": "node.uncordoned"} for state in ("resume", "undrain", "idle")},
}


def change(command: str, arguments: list[str], options: SlurmOptions) -> None:
    views = open_views(options)
    if command == "ping":
        if views.link.keys.cluster not in led_clusters(views.link):
            raise Refused(f"Slurmctld(primary) at {views.link.keys.cluster} is DOWN. See `cohortq status`.")
        say(f"Slurmctld(primary) at {views.link.keys.cluster} is UP")
    elif command == "update":
        _update(views, _settings(arguments))
    else:
        chosen = _active_jobs(views, " ".join(word.rpartition("=")[2] for word in arguments))
        change_jobs(views.link, [(request, *each) for request in _REQUESTS[command] for each in chosen])


def _active_jobs(views: Views, written: str) -> list[tuple[WorkloadRecord, list[SlurmJob]]]:
    """For each id, those of its jobs that haven't ended. There must be some."""
    chosen = []
    if not (ids := parse_job_ids(written)):
        raise Refused("No job identification provided")
    for asked in ids:
        if not (found := known_jobs(views, [asked])):
            raise Refused(f"{INVALID_JOB} for job {asked.job}")
        if not (jobs := list(chosen_jobs(*found[0], {}, ACTIVE_STATES))):
            raise Refused(f"Job {asked.job} has already finished. `cohortq rerun` submits it again, under a new id.")
        chosen.append((found[0][1], jobs))
    return chosen


def _settings(arguments: list[str]) -> dict[str, str]:
    """Read `JobId=12 TimeLimit+=30`. The first may also be two words, as in `job 12`."""
    if len(arguments) > 1 and "=" not in arguments[0]:
        arguments = [f"{arguments[0]}={arguments[1]}", *arguments[2:]]
    settings = {}
    for name, _, value in (argument.partition("=") for argument in arguments):
        settings[name.lower().rstrip("+-")] = name[len(name.rstrip("+-")) :] + value
    return settings


def _update(views: Views, settings: dict[str, str]) -> None:
    if jobs := settings.pop("jobid", None) or settings.pop("job", None):
        _check_settings(settings, "TimeLimit", "Priority", "Nice")
        change_jobs(views.link, [(_job_update(settings), *each) for each in _active_jobs(views, jobs)])
    elif nodes := settings.pop("nodename", None) or settings.pop("node", None):
        _check_settings(settings, "State", "Reason")
        if not (request := _NODE_REQUESTS.get(settings.get("state", "").lower())):
            raise Refused(f"State={settings.get('state', '')} is not supported. Write {', '.join(_NODE_REQUESTS)}.")
        if request["type"] == "node.cordoned":
            request = request | {"reason": settings.get("reason", "")}
        demand(views.link, [request | {"node": node} for node in parse_hostlist(nodes)])
    else:
        raise Refused("Only JobId=… and NodeName=… can be updated. Partitions are set with `cohortq apply`.")


def _check_settings(settings: dict[str, str], *known: str) -> None:
    if unknown := settings.keys() - map(str.lower, known):
        raise Refused(f"Updating {min(unknown)[:80]!r} is not supported, but only {', '.join(known)}.")


def _job_update(settings: dict[str, str]) -> RawEvent:
    request: RawEvent = {"type": "workload.updated"}
    if "timelimit" in settings:
        sign, limit = split_sign(settings["timelimit"])
        if (seconds := parse_time_limit(limit)) is None:
            raise Refused("Taking a job's TimeLimit away is not supported. Give it a longer one.")
        request["time"] = f"{sign * seconds:+}s" if sign else seconds
    if settings.keys() & {"priority", "nice"}:
        request["priority"] = parse_integer(settings.get("priority", "0")) - parse_integer(settings.get("nice", "0"))
    return request
