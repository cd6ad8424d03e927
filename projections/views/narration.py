"""Events as lines for people: what happened, to what, and because of which fact."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator

import orjson

from ...events.ids import WorkloadId
from ...events.log import Event, LoggedPlacement
from ...events.moments import format_time
from ...events.values.amounts import MILLI, format_amounts
from ...events.values.arrays import count_tasks
from ...events.values.durations import format_duration
from ..state.cluster import Cluster
from .text import dependency_text, indexes_text, labels_text

_LONGEST_VALUE = 200
_UNTOLD = {"seq", "time", "pass", "crc", "cause", "type", "workload", "name", "incarnation", "client", "each"}
_UNTOLD |= {"owner", "size_bytes"}


def _bundles(bundles: list[dict[str, int]]) -> str:
    alike = Counter(map(format_amounts, bundles))
    return " + ".join(f"{count} x ({text})" if count > 1 else text for text, count in alike.items())


def _placement(spot: LoggedPlacement) -> str:
    return f"{spot['node']}:gpu{','.join(map(str, spot['devices']))}" if spot.get("devices") else spot["node"]


class Narrator:
    """Writes events as lines of text.

    It remembers jobs' names and the facts that cause decisions. So give it every event that follows the state
    `cluster`, in order: to `tell`, or else to `note`.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._names = {workload.id: workload.name for workload in cluster.workloads.values() if workload.name}
        self._pass = 0
        self._facts: dict[int, str] = {}  # The type of each fact of the present pass, by its `seq`.

    def note(self, event: Event) -> None:
        """Remember what later lines need of an event, without writing a line for it."""
        if event["pass"] != self._pass:
            self._pass, self._facts = event["pass"], {}
        if "cause" not in event:
            self._facts[event["seq"]] = event["type"]
        if event["type"] == "workload.submitted" and "name" in event:
            self._names[event["workload"]] = event["name"]
        elif event["type"] == "workload.ended":
            self._names.pop(event["workload"], None)

    def tell(self, event: Event) -> str:
        """The line for an event. It may hold users' control characters, which the caller must escape."""
        if event["type"] == "workload.ended":
            subject = self._subject(event)  # Before `note` forgets the name.
            self.note(event)
        else:
            self.note(event)
            subject = self._subject(event)
        words, readable = [f"{event['type']:<21}", subject], self._readable_fields(event)
        if event.get("sender") == event.get("user"):
            readable["sender"] = ""
        for name, value in event.items():
            if name not in _UNTOLD and (text := readable[name] if name in readable else _plain(value, name)):
                words.append(f"{name}={text[:_LONGEST_VALUE]}{'…' * (len(text) > _LONGEST_VALUE)}")
        if "cause" in event:
            words.append(f"(cause: {event['cause']} {self._facts.get(event['cause'], '')}".rstrip() + ")")
        return "  ".join(filter(None, words)).replace("\n", "\\n").replace("\t", "\\t")

    def tell_wanted(self, events: Iterable[Event], wanted: Iterable[bool]) -> Iterator[tuple[Event, str]]:
        """Each wanted event with its line. The others are noted."""
        for event, is_wanted in zip(events, wanted, strict=True):
            if is_wanted:
                yield event, self.tell(event)
            else:
                self.note(event)

    def _job(self, workload_id: WorkloadId) -> str:
        return f"job {workload_id} ({self._names[workload_id]})" if workload_id in self._names else f"job {workload_id}"

    def _subject(self, event: Event) -> str:
        if event["type"] == "quotas.deleted" or event["type"] == "user.identified" or event["type"] == "token.revoked":
            return event["name"]
        return self._job(WorkloadId(named)) if isinstance(named := event.get("workload"), str) else ""

    def _readable_fields(self, event: Event) -> dict[str, str]:
        """The text of each field whose JSON would read badly. An empty text leaves the field out."""
        match event["type"]:
            case "workload.submitted":
                program = event.get("program", {})
                return {
                    "labels": labels_text(event.get("labels", {})),
                    "bundles": _bundles(event["bundles"]),
                    "dependencies": ", ".join(map(dependency_text, event.get("dependencies", ()))),
                    "begin_at": format_time(event["begin_at"]) if "begin_at" in event else "",
                    "program": program.get("function") or shlex.join(program.get("command", ())),
                    "array": f"{count_tasks(event['array']):,} tasks" if "array" in event else "",
                }
            case "workload.ended":
                return dict.fromkeys(("queue", "user", "key", "labels"), "")  # Its submission's line has these.
            case "workload.admitted":
                return {
                    "spots": " ".join(map(_placement, event["spots"])),
                    "index": str(event["index"] or ""),
                    "cpu_loans": ", ".join(
                        f"{max(loan['of_quota'], loan['of_room']) / MILLI:g} from {self._job(loan['workload'])}"
                        for loan in event.get("cpu_loans", ())
                    ),
                    "flavors": ",".join(name for name in dict.fromkeys(event["flavors"].values()) if name != "default"),
                }
            case "task.ended" if "spans" in event:
                return {"spans": indexes_text(event["spans"])}
            case "bundle.placed":
                return {"spots": " ".join(map(_placement, event["spots"]))}
            case "grant.reinstated":
                return {"spots": _placement(event["spots"][0]), "flavors": "", "admitted_at": ""}
            case "grant.awaited":
                return {"until": format_time(event["until"])}
            case "workload.preempted":
                return {"by": self._job(event["by"])}
            case "node.joined" | "node.capacity_changed":
                return {"capacity": format_amounts(event["capacity"])}
            case "node.maintenance_planned":
                ends_at = "" if event["ends_at"] is None else format_time(event["ends_at"])
                return {"starts_at": format_time(event["starts_at"]), "ends_at": ends_at}
            case "quotas.applied":
                return {kind: ",".join(objects) for kind, objects in event.items() if isinstance(objects, dict)}
        readable = {"indexes": ""} if event.get("indexes") == [0] else {}
        if event["type"] == "task.finished" and "seconds" in event:
            readable["seconds"] = f"{event['seconds']:.3f}"
        if event["type"] == "task.finished" and "used" in event:
            readable["used"] = ",".join(f"{name}:{figure}" for name, figure in event["used"].items())
        return readable


def _plain(value: object, name: str = "") -> str:
    if name.endswith("_s") and isinstance(value, int | float):
        return format_duration(value, exact=True)
    if isinstance(value, list):
        return ",".join(map(_plain, value))
    if isinstance(value, str):
        return value
    return "" if value is None or value == {} else orjson.dumps(value).decode()
