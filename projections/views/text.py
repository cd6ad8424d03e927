"""Records as commands and the dashboard show them."""

from collections.abc import Iterable, Mapping

from ...events.log import LoggedDependency, dependencies_of
from ...events.moments import format_window
from ...events.signals import exit_code_if_unhandled
from ...events.values.amounts import all_in_units
from ...events.values.arrays import Span
from .records import WindowRecord, WorkloadRecord, runs_of


def clauses(parts: Iterable[str | None]) -> str:
    """Join phrases and sentences with semicolons. Those that are empty are left out."""
    *first, last = [part for part in parts if part] or [""]
    return "; ".join([*(part.removesuffix(".") for part in first), last])


def window_text(window: WindowRecord) -> str:
    """Write a maintenance window. Once it has begun, its reason is that of the node's cordon, and is left out."""
    reason = f" ({window['reason']})" if window["reason"] and not window["begun"] else ""
    when = format_window(window["starts_at"], window["ends_at"])
    return f"{'out of service' if window['begun'] else 'maintenance planned'} {when}{reason}"


def indexes_text(spans: list[Span]) -> str:
    """Write spans as `--array` takes them."""
    ranges = (range(*span) for span in spans)
    return ",".join(
        f"{each[0]}" if len(each) == 1 else f"{each[0]}-{each[-1]}" + (f":{each.step}" if each.step > 1 else "")
        for each in ranges
    )


def dependency_text(dependency: LoggedDependency) -> str:
    """Write a dependency with the id of its job, such as `12`, `12[7] (its end)` or `12 (task by task)`."""
    awaited = dependency["workload"] + (f"[{dependency['index']}]" if "index" in dependency else "")
    notes = [
        {"succeeded": "", "ended": "its end", "failed": "its failure", "started": "its start"}[dependency["until"]],
        "task by task" * ("each" in dependency),
        f"for task {dependency['for_index']}" if "for_index" in dependency else "",
    ]
    return f"{awaited} ({', '.join(filter(None, notes))})" if any(notes) else awaited


def labels_text(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())


def unhandled_warning(record: WorkloadRecord) -> str | None:
    """For a job that failed with the exit code of its own `--signal`, a sentence that says so."""
    warning = record["submission"].get("program", {}).get("signal")
    if not warning or record["state"] != "failed" or record["exit_code"] != exit_code_if_unhandled(warning):
        return None
    return (
        f"It died of SIG{warning['name']}, which is its --signal. Its main process must handle that, "
        "so a shell script must `exec` the program that does."
    )


_INTERNAL = frozenset(("submission", "open_runs", "ended_runs", "ended_seq", "ran_on", "shape"))
_INTERNAL |= {"cancelled_indexes", "unfinished_indexes", "blocked_indexes", "task_endings"}


def described(record: WorkloadRecord) -> dict[str, object]:
    """A workload as `show --json` and `list --json` print it."""
    submission = record["submission"]
    program, bundles = submission.get("program", {}), list(map(all_in_units, submission["bundles"]))
    shown = {key: value for key, value in record.items() if key not in _INTERNAL}
    shown.update(
        labels=submission.get("labels", {}),
        waits=record.get("waits"),
        command=program.get("command"),
        function=program.get("function"),
        chdir=program.get("chdir"),
        resources=bundles[0],
        bundles=bundles,
        time_s=submission.get("time_s"),
        signal=program.get("signal"),
        lost_after_s=submission.get("lost_after_s"),
        after=submission.get("after", []),
        dependencies=dependencies_of(submission),
        begin_at=submission.get("begin_at"),
        used={name: figure for name, figure in record.get("used", {}).items() if name != "gpu_readings"} or None,
        runs=runs_of(record),
    )
    if "failed_indexes" in record:
        shown["failed_indexes"] = indexes_text(record["failed_indexes"])
    return shown
