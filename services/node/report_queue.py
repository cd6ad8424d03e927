"""Reports that wait to be sent, merged where one can speak for many tasks."""

from ...events.reports import Join, Report, TaskReport
from ...events.values.used import combine_used


class ReportQueue:
    def __init__(self) -> None:
        self.urgent = False  # Whether to send at once, because something waits for the scheduler's answer.
        self._starts: list[Report] = []  # They go first, so that no merge puts a task's end before its start.
        self._others: list[Report] = []
        self._mergeable: dict[tuple[object, ...], TaskReport] = {}

    def __bool__(self) -> bool:
        return bool(self._starts or self._others)

    def add(self, report: Report) -> None:
        self._others.append(report)
        self.urgent = True

    def add_join(self, join: Join) -> None:
        """Add a join ahead of all else, as the scheduler drops the reports of a node that it doesn't know."""
        self._starts.insert(0, join)
        self.urgent = True

    def merge(self, report: TaskReport) -> None:
        """Add a report about tasks. It joins a waiting one that says the same of other tasks of its slot."""
        key: tuple[object, ...] = report["type"], report["grant"], report.get("rank"), report["workload"]
        seconds = 0.0
        if report["type"] == "task.finished":
            key += report["exit_code"], report.get("ending"), report.get("reason")
            seconds = report.pop("seconds", 0.0)
        merged = self._mergeable.setdefault(key, report)
        if merged is report:
            (self._starts if report["type"] == "task.started" else self._others).append(report)
        else:
            merged["indexes"] += report["indexes"]
            if report["type"] == "task.finished" and "used" in report and merged["type"] == "task.finished":
                merged["used"] = combine_used(merged.get("used", {}), report["used"])
        if seconds and merged["type"] == "task.finished":
            merged["seconds"] = round(merged.get("seconds", 0) + seconds, 6)

    def take(self) -> list[Report]:
        reports = self._starts + self._others
        self._starts, self._others, self._mergeable, self.urgent = [], [], {}, False
        return reports
