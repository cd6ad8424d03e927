"""What a workload has really used, beside what it asked for."""

from collections.abc import Iterable, Iterator
from math import ceil
from typing import TypedDict

from ...events.ids import GrantId, WorkloadId
from ...events.log import TaskFinished
from ...events.values.amounts import MILLI, format_amount
from ...events.values.durations import format_duration
from ...events.values.used import Used, combine_used
from .records import WorkloadRecord

# A request is far off if less than this share of it was used, and the rest is worth having back.
_LOW_SHARE = 0.25
_SPARE_BYTES = 1 << 30
_SPARE_CPUS = 1.5
_LOW_GPU_BUSY = 0.1
_FEWEST_GPU_READINGS = 5
_SHORTEST_JUDGED_S = 10.0  # A shorter run is mostly start-up.
_HEADROOM = 1.5  # What a suggested --mem allows above the peak.
_MEMORY_STEP_BYTES = 128 << 20


class RunningUse(TypedDict):
    """What one running task, or one rank of it, has used so far."""

    workload: WorkloadId
    grant: GrantId
    index: int
    rank: int | None
    seconds: float
    used: Used
    gpu_idle_s: float | None  # For how long its GPUs have computed nothing, if they are measured.


def note_used(record: WorkloadRecord, event: TaskFinished) -> None:
    """Add what attempts used to a record in which their runs have been closed."""
    add_used(record, event.get("used"), seconds := event.get("seconds", 0))
    if "used" in event and "tasks" in record and len(event["indexes"]) == 1:
        reported = event["grant"], event["indexes"][0], event.get("rank")
        for run in reversed(record["ended_runs"]):
            if (run["grant"], run["index"], run.get("rank")) == reported:
                run["used"], run["ran_s"] = event["used"], seconds
                return


def add_used(record: WorkloadRecord, used: Used | None, seconds: float) -> None:
    """Add runs to a workload's totals. Short calls may come with no figures, as a later call's include theirs."""
    record["ran_s"] = round(record.get("ran_s", 0) + seconds, 6)
    if used:
        record["used"] = combine_used(record["used"], used) if record.get("used") else used


def with_running_use(record: WorkloadRecord, running: Iterable[RunningUse]) -> WorkloadRecord:
    """A copy of a record, whose totals include those of these tasks that are its open runs."""
    record, idle = record.copy(), []
    open_runs = {(record["id"], run["grant"], run["index"], run.get("rank")) for run in record["open_runs"].values()}
    for task in running:
        if (task["workload"], task["grant"], task["index"], task["rank"]) in open_runs:
            add_used(record, task["used"], task["seconds"])
            if task["gpu_idle_s"] is not None:
                idle.append(round(task["gpu_idle_s"], 1))
    if idle:
        record["gpu_idle_s"] = min(idle)
    return record


def used_lines(record: WorkloadRecord) -> Iterator[tuple[str, str]]:
    """What `show` says of a workload's use, as labels and values."""
    used = record.get("used", {})
    if "cpu_s" in used:
        busy = _busy_cpus(record)
        average = "" if busy is None else f", or {busy:.2f} of its {_asked_cpus(record):g} cpu on average"
        yield "cpu time", format_duration(used["cpu_s"]) + average
    if "peak_memory_bytes" in used:
        asked = _asked_bytes(record)
        yield "peak memory", _size(used["peak_memory_bytes"]) + (f" of its {_size(asked)}" if asked else "")
    if "gpu_busy" in used:
        idle_s = record.get("gpu_idle_s", 0)
        idle = f", and idle for the last {format_duration(idle_s)}" if idle_s >= _SHORTEST_JUDGED_S else ""
        yield "gpu busy", f"{used['gpu_busy']:.0%} of the time{idle}"
    if "peak_gpu_memory_bytes" in used:
        yield "peak gpu memory", _size(used["peak_gpu_memory_bytes"])


def request_advice(record: WorkloadRecord) -> Iterator[str]:
    """For each request that was far off, the rest of a sentence that starts with the job's name.

    Only a job that succeeded and wasn't short is judged: any other may not have come to its real work.
    """
    used, runs = record.get("used", {}), len(record["submission"]["bundles"]) * record.get("tasks", {}).get("total", 1)
    if record["state"] != "succeeded" or record.get("ran_s", 0) < runs * _SHORTEST_JUDGED_S:
        return
    asked_bytes, peak = _asked_bytes(record), used.get("peak_memory_bytes")
    if peak and peak < _LOW_SHARE * asked_bytes and asked_bytes - peak >= _SPARE_BYTES:
        enough = ceil(peak * _HEADROOM / _MEMORY_STEP_BYTES) * _MEMORY_STEP_BYTES
        advice = f"With --mem {_size(enough)} it may start sooner."
        yield f"used at most {_size(peak)} of its {_size(asked_bytes)} of memory. {advice}"
    asked, busy = _asked_cpus(record), _busy_cpus(record)
    if busy is not None and busy < _LOW_SHARE * asked and asked - busy >= _SPARE_CPUS:
        yield f"kept {busy:.1f} of its {asked:g} cpu busy on average. With fewer --cpus it may start sooner."
    if busy is not None and busy > 2 * asked and busy - asked >= _SPARE_CPUS:
        yield f"kept {busy:.1f} cpu busy on average, and asked for {asked:g}. Raise --cpus, or it slows other jobs."
    if used.get("gpu_readings", 0) >= _FEWEST_GPU_READINGS and used.get("gpu_busy", 1) < _LOW_GPU_BUSY:
        yield f"kept its GPUs busy for {used['gpu_busy']:.0%} of the time. It may wait for data, or need fewer --gpus."


def _busy_cpus(record: WorkloadRecord) -> float | None:
    """How many CPUs one of its tasks or ranks kept busy on average, or None if it ran too briefly to say."""
    cpu_s, ran_s = record.get("used", {}).get("cpu_s"), record.get("ran_s", 0)
    return None if cpu_s is None or ran_s < 1 else cpu_s / ran_s


def _asked_cpus(record: WorkloadRecord) -> float:
    bundles = record["submission"]["bundles"]
    return sum(bundle.get("cpu", 0) for bundle in bundles) / len(bundles) / MILLI


def _asked_bytes(record: WorkloadRecord) -> int:
    return max(bundle.get("memory", 0) for bundle in record["submission"]["bundles"])


def _size(amount_bytes: int) -> str:
    return format_amount("memory", amount_bytes)
