"""Dependencies between tasks. A job that waits for another is the case in which all its tasks wait for all of those."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, Self

from ...events.ids import WorkloadId
from ...events.log import Condition, LoggedDependency, Outcome
from .task_sets import TaskSet

# Each end of a dependency is one task's index, or one of these:
ALL_TASKS = -1
SAME_INDEX = -2  # At both ends: each task waits for the one of its own index.

START_OF_ALL = -3  # Only a key of `Workload.dependants`. See `Dependency.filed_under`.

Milestone = Literal["started"] | Outcome  # What a task or a workload has reached.

MET_BY: dict[Condition, tuple[Milestone, ...]] = {
    "succeeded": ("succeeded",),
    "failed": ("failed", "cancelled"),
    "ended": ("succeeded", "failed", "cancelled"),
    "started": ("started", "succeeded", "failed", "cancelled"),
}


class Dependency(NamedTuple):
    waiter: WorkloadId
    waiter_task: int
    awaited: WorkloadId
    awaited_task: int
    until: Condition

    @classmethod
    def of(cls, waiter: WorkloadId, logged: LoggedDependency) -> Self:
        whole = SAME_INDEX if logged.get("each") else ALL_TASKS
        awaited_task = logged.get("index", whole)
        return cls(waiter, logged.get("for_index", whole), logged["workload"], awaited_task, logged["until"])

    @property
    def filed_under(self) -> int:
        """Its key among the awaited workload's dependants. Starts are apart, so that they visit no other dependant."""
        return START_OF_ALL if (self.awaited_task, self.until) == (ALL_TASKS, "started") else self.awaited_task


# A workload's unmet dependencies, by `waiter_task`. Each has the tasks that still wait for it, or None for all.
Unmet = dict[int, dict[Dependency, TaskSet | None]]
# The unmet dependencies on a workload, by `filed_under`.
Dependants = dict[int, dict[Dependency, None]]


def concerning(filed: Mapping[int, Mapping[Dependency, object]], tasks: TaskSet | None) -> Iterator[Dependency]:
    """The dependencies of `Unmet` or `Dependants` that are about these single tasks, or with None, all of them."""
    if tasks is None:
        keys = sorted(filed)
    elif tasks.size < len(filed):
        keys = [SAME_INDEX, *tasks.indexes()]
    else:
        keys = [SAME_INDEX, *sorted(filter(tasks.holds, filed))]
    return iter([dependency for key in keys for dependency in filed.get(key, ())])
