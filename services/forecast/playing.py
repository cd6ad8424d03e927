"""Making a forecast: the core's own passes, on the facts that are expected."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import chain
from math import inf

from ...events import log
from ...events.ids import TaskId, WorkloadId
from ...projections.state.cluster import Cluster
from ...projections.state.run_times import RunTimes
from ...projections.state.waits import wait_reason
from ...projections.state.workloads import Queue, Workload
from ..explain.obstacles import queue_trouble
from ..scheduler import run_pass
from .estimates import Forecast, Hindrance
from .expected_facts import ExpectedFacts

FORECAST_WORK = 200_000  # A forecast runs no further pass after this much, as `Meter` counts it.
_WORK_OF_PASS = 20  # So that even passes which decide nothing use the budget up.


def forecast(
    cluster: Cluster,
    now: float,
    jobs: Collection[WorkloadId] | None = None,
    index: int | None = None,
    budget: int = FORECAST_WORK,
) -> Forecast:
    """Play the cluster forward until `jobs` have started, or with None until all work has ended, within a budget.

    With an `index`, what counts as the start of `jobs` is that of this task, and not of their next.
    This changes `cluster`, so throw it away afterwards.
    """
    now, cluster.run_times = max(now, cluster.now), _FixedRunTimes(cluster.run_times)
    asked = cluster.workloads.values() if jobs is None else filter(None, map(cluster.workloads.get, jobs))
    player = _Player(cluster, now, {workload.id: workload for workload in asked if is_waiting(workload)}, index)
    player.forecast["hindrances"].update((job, "not_waiting") for job in jobs or () if job not in player.unstarted)
    awaited = {
        workload.id for workload in player.unstarted.values() if not (workload.on_hold or workload.after_futures)
    }
    give_up_at = cluster.meter.work + budget
    while (awaited or jobs is None) and (due_at := player.next_due()) < inf:
        if cluster.meter.work >= give_up_at:
            player.forecast["cut_at"] = due_at
            break
        awaited.difference_update(player.play(due_at))
    player.account_for_the_rest()
    return player.forecast


def is_waiting(workload: Workload) -> bool:
    """Whether any of a workload has yet to start."""
    return bool(workload.waiting_tasks or workload.blocked or wait_reason(workload))


class _FixedRunTimes(RunTimes):
    """A history that learns nothing, as a forecast must not take its own guesses for run times that were measured."""

    def __init__(self, measured: RunTimes) -> None:
        self.by_user = measured.by_user

    def record(self, user: str, kind: int, seconds: float, attempts: int) -> None:
        pass


class _Player:
    def __init__(self, cluster: Cluster, now: float, unstarted: dict[WorkloadId, Workload], index: int | None) -> None:
        self._index = index
        self.forecast = Forecast(made_at=now, cut_at=None, starts={}, ends={}, places={}, hindrances={})
        self.unstarted = unstarted  # The jobs that were asked about, until each starts or ends.
        self._cluster, self._facts = cluster, ExpectedFacts(cluster, now)
        self._placed: Counter[str] = Counter()  # How many places were given in each queue.
        # Work that runs may be preempted in the play, and start again. That is not the end of a present wait.
        running = (workload_id for grant in cluster.grants.values() for workload_id, _ in grant.tasks)
        self._running = {each.id for each in filter(None, map(cluster.workloads.get, running)) if not is_waiting(each)}

    def next_due(self) -> float:
        deadline = self._cluster.next_deadline()
        return max(self.forecast["made_at"], min(self._facts.next_at(), inf if deadline is None else deadline))

    def play(self, now: float) -> list[WorkloadId]:
        """Run one pass, and return the jobs that it started or ended."""
        self._cluster.meter.work += _WORK_OF_PASS
        # Facts go before deadlines, or work that is expected to take just its time limit would fail for it.
        if self._facts.next_at() <= now:
            events = run_pass(self._cluster, now, facts=self._facts.take(now)).events
        else:
            events = run_pass(self._cluster, now, heard_until=now).events
        for event in events:
            self._facts.note(event)
        return [workload_id for event in events for workload_id in self._note(event)]

    def _note(self, event: log.Event) -> Iterator[WorkloadId]:
        if event["type"] == "workload.ended":
            self.forecast["ends"][event["workload"]] = event["time"]
            if self.unstarted.pop(event["workload"], None):
                self.forecast["hindrances"][event["workload"]] = "fails"
            yield event["workload"]
        for workload_id, index in _started_by(self._cluster, event):
            if self._index not in (None, index) and workload_id in self.unstarted:
                continue
            if workload_id not in self.forecast["starts"] and workload_id not in self._running:
                self.forecast["starts"][workload_id] = event["time"]
                self.unstarted.pop(workload_id, None)
                if (workload := self._cluster.workloads.get(workload_id)) and workload.shape.queue:
                    self._place(workload.shape.queue, workload_id)
                yield workload_id

    def _place(self, queue: Queue, workload_id: WorkloadId) -> None:
        self._placed[queue.name] += 1
        self.forecast["places"][workload_id] = self._placed[queue.name]

    def account_for_the_rest(self) -> None:
        """Note what hinders the jobs that haven't started. If the budget ran out, the others keep their order."""
        queues: dict[Queue, None] = {}
        for workload in self.unstarted.values():
            if hindrance := _hindrance(self._cluster, workload):
                self.forecast["hindrances"][workload.id] = hindrance
            elif workload.shape.queue and self.forecast["cut_at"] is not None:
                queues[workload.shape.queue] = None
        for queue in queues:
            in_line = (each for each in _in_line(self._cluster, queue) if each not in self.forecast["starts"])
            for place, workload_id in enumerate(in_line, self._placed[queue.name] + 1):
                if workload_id in self.unstarted:
                    self.forecast["places"][workload_id] = place


def _started_by(cluster: Cluster, event: log.Event) -> Iterable[TaskId]:
    """The tasks that an event launches."""
    match event["type"]:
        case "workload.admitted" if not event.get("held"):
            return [(event["workload"], event["index"])]
        case "grant.cleared" | "bundle.placed" if not event.get("held") and event["grant"] in cluster.grants:
            return cluster.grants[event["grant"]].tasks
        case "lease.extended":
            return ((workload_id, index) for workload_id, indexes in event["tasks"].items() for index in indexes)
    return ()


def _hindrance(cluster: Cluster, workload: Workload) -> Hindrance | None:
    shape = workload.shape
    if workload.on_hold or ("group" not in shape.requirements and queue_trouble(cluster, shape)):
        return "held"
    if workload.after_futures:
        return "futures"
    # While a window is ahead or under way, its end may give the work a node again.
    return "never" if shape.parking and shape.parking.never and not cluster.nodes.calendar.starts else None


def _in_line(cluster: Cluster, queue: Queue) -> Iterator[WorkloadId]:
    """A queue's waiting workloads as they stand now: by priority, then by their users' usage, and then by age."""
    at_limit = (shape for shapes in queue.at_user_limit.values() for shape in shapes)
    share_of = cache(lambda user: cluster.usage_of(queue, user, cluster.now).share if queue.takes_turns else 0)
    by_rank: dict[tuple[int, float], dict[int, Workload]] = {}
    for shape in chain(queue.line.members.values(), at_limit):
        by_rank.setdefault((-shape.priority, share_of(shape.user)), {}).update(shape.waiting.members)
    for _, by_turn in sorted(by_rank.items()):
        yield from (by_turn[turn].id for turn in sorted(by_turn))
