"""Events as lines for people: what happened, to what, and because of which fact."""

import shlex
from collections import Counter
from collections.abc import Callable
from typing import Any

import orjson

from ...events.ids import WorkloadId
from ...events.log import Event
from ...events.values.amounts import format_amounts
from ...events.values.arrays import count_tasks
from ...events.values.durations import format_duration
from ..state.cluster import Cluster

_LONGEST_VALUE = 200
_UNTOLD = {"seq", "time", "pass", "crc", "cause", "type", "workload", "name", "incarnation", "client", "each"}


def _bundles(bundles: list[dict[str, int]]) -> str:
    alike = Counter(map(format_amounts, bundles))
    return " + ".join(f"{count} x ({text})" if count > 1 else text for text, count in alike.items())


def _spot(spot: dict[str, Any]) -> str:
    return f"{spot['node']}:gpu{','.join(map(str, spot['devices']))}" if spot.get("devices") else spot["node"]


# How a field is shown, where its JSON reads badly. An empty text leaves it out.
_SHOWN: dict[str, Callable[[Any], str]] = {
    "capacity": format_amounts,
    "bundles": lambda bundles: _bundles(bundles) if bundles and isinstance(bundles[0], dict) else _plain(bundles),
    "spots": lambda spots: " ".join(map(_spot, spots)),
    "program": lambda program: program.get("function") or shlex.join(program.get("command", ())),
    "array": lambda spans: f"{count_tasks(spans):,} tasks",
    "indexes": lambda indexes: "" if indexes == [0] else _plain(indexes),
    "index": lambda index: str(index or ""),
    "seconds": lambda seconds: f"{seconds:.3f}",
    "time_s": format_duration,
    "flavors": lambda flavors: ",".join(name for name in dict.fromkeys(flavors.values()) if name != "default"),
}


class Narrator:
    """It must see every event after the cluster's, in order to know jobs' names and decisions' causes."""

    def __init__(self, cluster: Cluster) -> None:
        self._names = {workload.id: workload.name for workload in cluster.workloads.values() if workload.name}
        self._pass = 0
        self._facts: dict[int, str] = {}  # Of the present pass.

    def note(self, event: Event) -> None:
        """See an event that is not to be told."""
        if event["pass"] != self._pass:
            self._pass, self._facts = event["pass"], {}
        if "cause" not in event:
            self._facts[event["seq"]] = event["type"]
        if event["type"] == "workload.submitted" and "name" in event:
            self._names[event["workload"]] = event["name"]
        elif event["type"] == "workload.ended":
            self._names.pop(event["workload"], None)

    def tell(self, event: Event) -> str:
        """One line, in which users' text is not yet made inert."""
        fields: Any = event
        kind, workload = event["type"], fields.get("workload")
        subject = self._job(workload) if workload else fields.get("name", "")  # Its end forgets its name.
        self.note(event)
        words = [f"{kind:<21}", self._job(workload) if kind == "workload.submitted" else subject]
        for name, value in fields.items():
            if name not in _UNTOLD and (text := self._value(kind, name, value)):
                words.append(f"{name}={text[:_LONGEST_VALUE]}{'…' * (len(text) > _LONGEST_VALUE)}")
        if "cause" in event:
            words.append(f"(cause: {event['cause']} {self._facts.get(event['cause'], '')}".rstrip() + ")")
        return "  ".join(filter(None, words)).replace("\n", "\\n").replace("\t", "\\t")

    def _job(self, workload_id: WorkloadId) -> str:
        return f"job {workload_id} ({self._names[workload_id]})" if workload_id in self._names else f"job {workload_id}"

    def _value(self, kind: str, name: str, value: Any) -> str:
        if kind == "quotas.applied" and isinstance(value, dict):
            return ",".join(value)
        if kind == "workload.preempted" and name == "by":
            return self._job(value)
        return _SHOWN.get(name, _plain)(value)


def _plain(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_plain, value))
    if isinstance(value, str):
        return value
    return "" if value is None or value == {} else orjson.dumps(value).decode()
