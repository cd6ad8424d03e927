"""How dependencies are made and met.

One that can no longer be met stays unmet here, until `services/lifecycle/dependencies.py` has ended what waits for it.
"""

from collections.abc import Iterable

from ...events import log
from ..state.cluster import Cluster
from ..state.dependencies import ALL_TASKS, MET_BY, SAME_INDEX, START_OF_ALL, Dependency, Milestone, concerning
from ..state.task_ranges import TaskRanges
from ..state.task_sets import TaskSet
from ..state.workloads import Workload


def add_dependencies(cluster: Cluster, waiter: Workload, event: log.WorkloadSubmitted) -> None:
    """Have a new workload wait for those of its dependencies that aren't met yet. Call it before `add_workload`."""
    everything = TaskSet(reversed(waiter.unstarted))
    ready = TaskSet(everything)
    dependencies = [Dependency.of(waiter.id, logged) for logged in log.dependencies_of(event)]
    # A snapshot lists them by the task that waits, and must file them again in this same order.
    for dependency in sorted(dependencies, key=lambda each: (each.waiter_task, int(each.awaited))):
        if dependency.waiter_task == SAME_INDEX:
            tasks = everything.within(_yet_to_succeed(cluster, dependency))
            is_met = not tasks
        else:
            tasks = TaskSet.of([dependency.waiter_task] if dependency.waiter_task != ALL_TASKS else [])
            is_own = dependency.awaited == waiter.id
            is_met = not is_own and milestone_of_awaited(cluster, dependency) in MET_BY[dependency.until]
        if not is_met:
            file_dependency(cluster, waiter, dependency, tasks or None)
            ready.cut(tasks)
    everything.cut(ready)
    if everything:
        waiter.blocked, waiter.unstarted, waiter.waiting_tasks = everything, TaskRanges(reversed(ready)), ready.size


def milestone_of_awaited(cluster: Cluster, dependency: Dependency) -> Milestone | None:
    """How far the job or the one task has got that a dependency is on. It is None if that has never started."""
    index = dependency.awaited_task
    if awaited := cluster.workloads.get(dependency.awaited):
        if index != ALL_TASKS:
            return awaited.milestone_of(index)
        return "started" if dependency.until == "started" and awaited.has_started() else None
    if (ended := cluster.ended.get(dependency.awaited)) is None:
        return "succeeded"  # Only a what-if replay can name a job that was forgotten since.
    return ended.array.outcome_of(index) if ended.array and index != ALL_TASKS else ended.outcome


def _yet_to_succeed(cluster: Cluster, dependency: Dependency) -> TaskSet:
    """The tasks of the awaited array that are unfinished, failed or cancelled."""
    awaited = cluster.workloads.get(dependency.awaited)
    tasks = awaited.unfinished_tasks() if awaited else TaskSet()
    array = cluster.array_of(dependency.awaited)
    for unsuccessful in array.unsuccessful.values() if array else ():
        tasks.add(unsuccessful)
    return tasks


def file_dependency(cluster: Cluster, waiter: Workload, dependency: Dependency, tasks: TaskSet | None) -> None:
    """Note an unmet dependency at both of its ends. `tasks` are those that wait for it, or None for all."""
    waiter.unmet = waiter.unmet or {}
    waiter.unmet.setdefault(dependency.waiter_task, {})[dependency] = tasks
    waiter.blockers = len(waiter.unmet.get(ALL_TASKS, ()))
    if awaited := waiter if dependency.awaited == waiter.id else cluster.workloads.get(dependency.awaited):
        awaited.dependants = awaited.dependants or {}
        awaited.dependants.setdefault(dependency.filed_under, {})[dependency] = None


def _unfile(cluster: Cluster, waiter: Workload, dependency: Dependency) -> None:
    awaited = cluster.workloads.get(dependency.awaited)
    for filed, key in (waiter.unmet, dependency.waiter_task), (awaited and awaited.dependants, dependency.filed_under):
        if filed:
            del filed[key][dependency]
            if not filed[key]:
                del filed[key]
    waiter.blockers -= dependency.waiter_task == ALL_TASKS


def waiting_for(waiter: Workload, dependency: Dependency) -> TaskSet | None:
    """The tasks that still wait for an unmet dependency, or None if the workload waits for it as a whole."""
    assert waiter.unmet
    return waiter.unmet[dependency.waiter_task][dependency]


def meet_dependencies(cluster: Cluster, awaited: Workload, milestone: Milestone, tasks: TaskSet | None) -> None:
    """Let go what waited for these tasks of a workload to reach a milestone, or with None, for its end."""
    dependants = awaited.dependants or {}
    for dependency in concerning(dependants, tasks):
        if milestone in MET_BY[dependency.until]:
            _meet(cluster, dependency, tasks)
    if START_OF_ALL in dependants and awaited.has_started():
        for dependency in list(dependants[START_OF_ALL]):
            _meet(cluster, dependency, None)


def note_input_node(cluster: Cluster, awaited: Workload, tasks: TaskSet | None, node: str) -> None:
    """Tell the calls that wait for these calls where they ran, as a large result stays there."""
    for dependency in concerning(awaited.dependants or {}, tasks):
        if (waiter := cluster.workloads[dependency.waiter]).shape.kind == "call":
            waiter.input_nodes = waiter.input_nodes or {}
            waiter.input_nodes[dependency.waiter_task] = node


def _meet(cluster: Cluster, dependency: Dependency, done: TaskSet | None) -> None:
    waiter = cluster.workloads[dependency.waiter]
    if (waiting := waiting_for(waiter, dependency)) is None:
        waiter.since = cluster.now
        _unfile(cluster, waiter, dependency)
    else:
        freed = waiting.cut(done if done and dependency.waiter_task == SAME_INDEX else TaskSet(waiting))
        if not waiting:
            _unfile(cluster, waiter, dependency)
        _release(cluster, waiter, freed.indexes())
    unblock(cluster, waiter)


def _release(cluster: Cluster, waiter: Workload, indexes: Iterable[int]) -> None:
    """Have those of these blocked tasks wait for their turn that have no other dependency of their own."""
    unmet = waiter.unmet or {}
    others = [tasks for tasks in unmet.get(SAME_INDEX, {}).values() if tasks]
    free = (index for index in indexes if index not in unmet and not any(each.holds(index) for each in others))
    if released := take_blocked(waiter, TaskSet.of(free)):
        if not waiter.waiting_tasks:
            waiter.since = cluster.now
        waiter.unstarted.put_in_order(released)
        waiter.waiting_tasks += released.size
        waiter.shape.waiting_tasks += released.size


def take_blocked(waiter: Workload, tasks: TaskSet) -> TaskSet:
    taken = waiter.blocked.cut(tasks) if waiter.blocked else TaskSet()
    waiter.blocked = waiter.blocked or None
    return taken


def block_again(waiter: Workload, indexes: list[int]) -> list[int]:
    """Of tasks that come back from a lease, block those whose dependencies are still unmet. Returns the others."""
    unmet = waiter.unmet or {}
    if blocked := TaskSet.of(index for index in indexes if index in unmet):
        waiter.blocked = waiter.blocked or TaskSet()
        waiter.blocked.add(blocked)
    return [index for index in indexes if index not in unmet]


def unblock(cluster: Cluster, workload: Workload) -> None:
    """Line up a workload that has one thing less to wait for, and note it for whoever folds the event."""
    cluster.waiting.line_up(workload)
    cluster.unblocked.append(workload)


def drop_dependencies(cluster: Cluster, waiter: Workload, tasks: TaskSet | None) -> None:
    """Forget what tasks that have ended were waiting for, or with None, all that their workload was."""
    if tasks:
        take_blocked(waiter, tasks)
    for dependency in concerning(waiter.unmet or {}, tasks):
        if tasks and (waiting := waiting_for(waiter, dependency)):
            waiting.cut(tasks)
            if waiting:
                continue
        _unfile(cluster, waiter, dependency)
