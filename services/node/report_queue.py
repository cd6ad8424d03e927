"""Reports that wait to be sent, merged where one can speak for many tasks."""

from typing import Any

Report = dict[str, Any]  # One of `events.reports`, as it is written.


class ReportQueue:
    def __init__(self) -> None:
        self.urgent = False  # Something waits for the scheduler's answer.
        self._starts: list[Report] = []  # They go first, so that no merge puts a task's end before its start.
        self._others: list[Report] = []
        self._open: dict[tuple[object, ...], Report] = {}

    def __bool__(self) -> bool:
        return bool(self._starts or self._others)

    def add(self, report: Report) -> None:
        self._others.append(report)
        self.urgent = True

    def add_task(
        self, kind: str, grant: int, rank: int | None, workload: str, index: int, seconds: float = 0, **outcome: object
    ) -> None:
        """Tasks of one workload and slot share a report if they fared alike."""
        key = (kind, grant, rank, workload, *outcome.values())
        if not (report := self._open.get(key)):
            report = self._open[key] = {"type": kind, "grant": grant, "workload": workload, "indexes": []}
            report |= {name: value for name, value in outcome.items() if value is not None or name == "exit_code"}
            if rank is not None:
                report["rank"] = rank
            (self._starts if kind == "task.started" else self._others).append(report)
        report["indexes"].append(index)
        if seconds:
            report["seconds"] = round(report.get("seconds", 0) + seconds, 6)

    def take(self) -> list[Report]:
        reports = self._starts + self._others
        self._starts, self._others, self._open, self.urgent = [], [], {}, False
        return reports
