"""Where a command's standard streams lead: to files that it names, or to the caller of `run`."""

import posixpath

from ...events import log
from ...events.errors import Refused
from ...events.requests import Submit
from ...events.values.arrays import count_tasks
from ...events.values.file_patterns import has_symbol, refuse_a_folder


def add_streams(fact: log.WorkloadSubmitted, request: Submit) -> None:
    if fact["kind"] != "command":
        raise Refused(f"Only a command has `output`, `error`, `stdin` or `terminal`, and this is a {fact['kind']}.")
    if request.stdin or request.terminal:
        _add_caller(fact, request)
    else:
        _add_files(fact, request)


def _add_caller(fact: log.WorkloadSubmitted, request: Submit) -> None:
    for field in "array", "each", "retries":
        if getattr(request, field):
            raise Refused(f"{field}: a job with a terminal or stdin runs only once, as its input isn't stored.")
    for field in "output", "error":
        if getattr(request, field):
            raise Refused(f"{field}: a job with a terminal or stdin sends its output only to you. Redirect it with >.")
    fact["program"]["caller"] = {"terminal": request.terminal}


def _add_files(fact: log.WorkloadSubmitted, request: Submit) -> None:
    for field, pattern in ("output", request.output), ("error", request.error):
        if not pattern:
            continue
        refuse_a_folder(field, pattern)
        if not (request.chdir or pattern.startswith("/")):
            raise Refused(f"{field}: a job with no `chdir` runs in a folder that is deleted. Give an absolute path.")
    fact["program"]["files"] = {
        "output": request.output,
        "error": request.error,
        "append": request.append or bool(shared_file_notice(fact, request)),
        "name": fact.get("name") or posixpath.basename(fact["program"]["command"][0]),
        "user": fact.get("user", ""),
        "in_array": "array" in fact,
    }


def shared_file_notice(fact: log.WorkloadSubmitted, request: Submit) -> str | None:
    """What to tell the user if several tasks or ranks name one file. They then append, so that none wipes another's."""
    for pattern in request.output, request.error:
        if not pattern or pattern.startswith("/dev/") or request.append:
            continue
        if "array" in fact and count_tasks(fact["array"]) > 1 and not has_symbol(pattern, "ajJ"):
            return f"All tasks append to {pattern[:200]}, which is not emptied first. For a file each, put %a in it."
        if len(fact["bundles"]) > 1 and not request.batch and not has_symbol(pattern, "nt"):
            return f"All ranks append to {pattern[:200]}, which is not emptied first. For a file each, put %t in it."
    return None
