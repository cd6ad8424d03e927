"""Who held, cancelled or otherwise changed a workload, for its record."""

from ...events import log
from ...events.values.durations import format_duration
from .records import WorkloadRecord

CHANGES_KEPT = 10

_Change = log.WorkloadUpdated | log.WorkloadCancelled | log.WorkloadRequeued | log.WorkloadSignalled


def note_change(record: WorkloadRecord, event: _Change) -> None:
    changes = record.setdefault("changes", [])
    changes.append({"time": event["time"], "sender": event.get("sender"), "what": _in_words(event)})
    del changes[:-CHANGES_KEPT]


def _in_words(event: _Change) -> str:
    if event["type"] == "workload.updated":
        words = ["held" if event["held"] else "released"] if "held" in event else []
        words += [f"priority set to {event['priority']}"] if "priority" in event else []
        words += [f"time limit set to {format_duration(event['time_s'])}"] if "time_s" in event else []
        words += [f"told that its futures {event['futures']}"] if "futures" in event else []
        return " and ".join(words)
    done = f"sent {event['signal']}" if event["type"] == "workload.signalled" else event["type"].partition(".")[2]
    if not (indexes := event.get("indexes")):
        return done
    return f"task {indexes[0]} {done}" if len(indexes) == 1 else f"{len(indexes):,} tasks {done}"
