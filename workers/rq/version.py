"""Checking that we can work with this RQ. We extend its worker and use its keys, so check before importing them."""

import inspect
import re
import sys
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from ...events.errors import Refused

_OLDEST, _FIRST_TOO_NEW = (3, 1), (4, 0)

# What we rely on that RQ doesn't document. First, the worker's methods that we override or call, with their parameters.
_WORKER_METHODS = {
    "_finalize_failure": "job queue execution exc_info",
    "_finalize_success": "job queue execution return_value",
    "_handle_stopped_job": "job queue execution",
    "cleanup_execution": "job pipeline execution",
    "handle_exception": "job exc_info",
    "handle_execution_ended": "job queue heartbeat_ttl",
    "handle_job_failure": "job queue started_job_registry exc_string execution",
    "handle_job_retry": "job queue retry started_job_registry execution",
    "handle_job_success": "job queue started_job_registry execution",
    "handle_payload": "message",
    "kill_horse": "sig",
    "maintain_heartbeats": "job execution",
    "monitor_work_horse": "job queue execution",
    "perform_job": "job queue execution",
    "prepare_execution": "job",
    "prepare_job_execution": "job remove_from_intermediate_queue",
    "wait_for_horse": "",
}
_ATTRIBUTES = {"rq:Worker": "_horse_pid _is_horse _stopped_job_id executions", "rq.job:Job": "_success_callback_name"}


def require_supported_rq() -> None:
    """Raise `Refused`, naming the version to install, unless this interpreter has one that we support."""
    needed = f"cohortq needs RQ 3.1 or a later 3.x, but {sys.executable}"
    try:
        from rq.version import VERSION
    except ImportError as error:
        raise Refused(f"{needed} can't import RQ ({error}). Install 'rq>=3.1,<4' there.") from error
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", VERSION))) < _FIRST_TOO_NEW:
        raise Refused(f"{needed} has RQ {VERSION}. Install 'rq>=3.1,<4' there.")
    try:
        changed = ", ".join(_changed_parts())
    except (ImportError, AttributeError, TypeError) as error:
        changed = str(error)
    if changed:
        raise Refused(
            f"{sys.executable} has RQ {VERSION}, which has changed what cohortq relies on: {changed}. "
            "Upgrade cohortq, or install 'rq==3.1.*' there."
        )


def _changed_parts() -> Iterator[str]:
    from rq import Worker
    from rq.defaults import RQ_KEY_PREFIX
    from rq.executions import Execution, ExecutionRegistry

    for name, parameters in _WORKER_METHODS.items():
        method = getattr(Worker, name, None)
        if not method or list(inspect.signature(method).parameters)[1:] != parameters.split():
            yield f"Worker.{name}"
    for path, names in _ATTRIBUTES.items():
        owner = resolve_name(path)
        constructors = filter(inspect.isfunction, (vars(each).get("__init__") for each in owner.__mro__))
        assigned = {name for constructor in constructors for name in constructor.__code__.co_names}
        yield from (f"{owner.__name__}.{name}" for name in names.split() if name not in assigned)
    unused: Any = None  # Naming a key takes no connection.
    execution = Execution("ID", "JOB", unused)
    keys = execution.key, execution.composite_key, ExecutionRegistry("JOB", unused).key
    if keys != (f"{RQ_KEY_PREFIX}:execution:JOB:ID", "JOB:ID", f"{RQ_KEY_PREFIX}:executions:JOB"):
        yield "the keys of executions"
