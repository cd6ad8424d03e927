"""What an array's record says of its tasks."""

from bisect import bisect_left

from ...events.values.arrays import Span
from .records import FINISHED, WorkloadRecord, WorkloadState, runs_of
from .used import add_used


def task_state(array: WorkloadRecord, index: int) -> WorkloadState:
    if _among(array["failed_indexes"], index):
        return "failed"
    if _among(array.get("cancelled_indexes", []), index):
        return "cancelled"
    if any(run["index"] == index for run in array["open_runs"].values()):
        return "running"
    unfinished = array.get("unfinished_indexes", [] if array["state"] in FINISHED else array["submission"]["array"])
    return "pending" if _among(unfinished, index) else "succeeded"


def running_indexes(array: WorkloadRecord) -> list[int]:
    return sorted({run["index"] for run in array["open_runs"].values()})


def waiting_spans(array: WorkloadRecord) -> list[Span]:
    """Its unfinished tasks, less those that run."""
    left, running = [], running_indexes(array)
    for start, stop, step in array.get("unfinished_indexes", []):
        for index in running[bisect_left(running, start) : bisect_left(running, stop)]:
            if (index - start) % step == 0:
                left.append([start, index, step])
                start = index + step
        left.append([start, stop, step])
    return [span for span in left if range(*span)]


def task_record(array: WorkloadRecord, index: int | None) -> WorkloadRecord:
    """An array's record as it is for one task, or with no index, any record as it is.

    An array keeps only its latest runs and reasons, so a task that ended long ago has its state and little else.
    """
    if index is None:
        return array
    state, runs = task_state(array, index), [run for run in runs_of(array) if run["index"] == index]
    ending = next((each for each in array.get("task_endings", ()) if _among(each["indexes"], index)), None)
    attempts = max((run["attempt"] for run in runs), default=int(state == "succeeded"))
    task = array | {
        "index": index,
        "state": state,
        "exit_code": ending["exit_code"] if ending else 0 if state == "succeeded" else None,
        "reason": ending["reason"] if ending else None,
        "attempts": attempts,
        "nodes": sorted({run["node"] for run in runs if run["node"] and run["attempt"] == attempts}),
        "started_at": min((run["started_at"] for run in runs), default=None),
        "ended_at": runs[-1].get("ended_at") if runs and state in FINISHED else None,
        "open_runs": {key: run for key, run in array["open_runs"].items() if run["index"] == index},
        "ended_runs": [run for run in array["ended_runs"] if run["index"] == index],
    }
    del task["tasks"], task["failed_indexes"]
    task["used"], task["ran_s"] = {}, 0
    for run in task["ended_runs"]:
        add_used(task, run.get("used"), run.get("ran_s", 0))
    if state != "pending":
        task.pop("waits", None)
    elif _among(array.get("blocked_indexes", []), index) and task.get("waits", {}).get("reason") != "dependency":
        task["waits"] = {"reason": "dependency", "text": "Waits for other tasks, which `cohortq why` names."}
    return task


def _among(spans: list[Span], index: int) -> bool:
    return any(index in range(*span) for span in spans)
