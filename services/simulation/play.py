"""Playing a scenario's steps."""

from collections.abc import Iterator
from typing import NamedTuple

from ...events.errors import Refused, unknown
from ...events.files.manifests import to_quotas
from ...events.ids import WorkloadId
from ...events.requests import VIRTUAL_PROGRAM
from ...events.values.fields import BadField
from ...projections.state.workloads import Grant, Workload
from .cluster import VirtualCluster
from .scenarios import NodeChange, Scenario, ScenarioState, Step

STEP_S = 1.0


class Played(NamedTuple):
    number: int  # From 0.
    step: Step
    state: ScenarioState | None  # None if `final` left it out.
    differences: list[str]
    notices: list[str]


def play(scenario: Scenario, *, final: bool = False) -> Iterator[Played]:
    """Play a scenario step by step. With `final`, only the last step and those with `expect` get a state."""
    stage = Stage(scenario.fair_sharing)
    for number, step in enumerate(scenario.steps):
        try:
            notices = stage.take(step)
        except Refused as error:
            cause = error if isinstance(error, BadField) else BadField((), str(error))
            raise cause.within(("steps", number, step.action)) from None
        state = stage.state() if step.expect or not final or number == len(scenario.steps) - 1 else None
        differences = list(step.expect.differences(state)) if step.expect and state else []
        yield Played(number, step, state, differences, notices)


class Stage:
    """A virtual cluster that takes a scenario's steps, and knows workloads by their names in it."""

    def __init__(self, fair_sharing: bool = False) -> None:
        self.virtual = VirtualCluster(keep_events=True)
        self._ids: dict[str, WorkloadId | None] = {}  # By name. None for a workload that was refused.
        self._failed: list[str] = []
        self._names: dict[str, str] = {}
        self._events_seen = 0
        self._notices: list[str] = []
        if fair_sharing:
            self._publish({"type": "quotas.applied", "fair_sharing": True})

    def take(self, step: Step) -> list[str]:
        """Do the step's action, let its time pass, and return the notices that came of it."""
        self._notices = []
        if step.apply is not None:
            to_quotas(step.apply)  # Checked here too, as this refusal names the field, and so the line.
            self._publish({"type": "quotas.applied", "manifests": step.apply})
        elif step.delete:
            self._publish({"type": "quotas.deleted", "kind": step.delete.kind, "name": step.delete.name})
        elif step.node:
            self._set_node(step.node)
        elif step.submit:
            self._submit(step.submit)
        elif step.finish:
            self._finish(step.finish)
        elif step.cancel and (workload := self._unfinished(step.cancel)):
            self._cancel(workload)
        elif step.kill:
            self._kill(step.kill)
        self.virtual.advance(self.virtual.now + (STEP_S if step.wait is None else step.wait))
        self._note_failures()
        return self._notices

    def state(self) -> ScenarioState:
        state: ScenarioState = {"running": [], "pending": [], "failed": list(self._failed), "flavors": {}, "nodes": {}}
        for workload in self.virtual.cluster.workloads.values():
            name, grant = self._names[workload.id], workload.own_grant()
            state["running" if _holds_all(grant) else "pending"].append(name)
            if grant and grant.flavors:
                state["flavors"][name] = dict(grant.flavors)
            if grant and grant.placements:
                state["nodes"][name] = [placement.node.name if placement else None for placement in grant.placements]
        return state

    def _publish(self, event: dict[str, object]) -> None:
        [receipt] = self.virtual.publish(event)
        if "error" in receipt:
            raise Refused(receipt["error"])
        self._notices += receipt.get("notices", [])

    def _set_node(self, change: NodeChange) -> None:
        fields = change.model_dump(exclude={"name"}, exclude_none=True)
        node = self.virtual.cluster.nodes.by_name.get(change.name)
        if node and node.alive:
            self._publish({"type": "node.capacity_changed", "node": change.name, **fields})
        else:
            self.virtual.join(change.name, **fields)

    def _kill(self, name: str) -> None:
        nodes = self.virtual.cluster.nodes.by_name
        if name not in nodes:
            raise unknown("node", name, nodes)
        if nodes[name].alive:
            self.virtual.kill(name)

    def _submit(self, written: dict[str, object]) -> None:
        name = str(written["name"])
        if name in self._ids:
            raise BadField(("name",), f"{name} is taken, and a name is unique in a scenario.")
        [receipt] = self.virtual.publish(_stand_ins(written) | written | {"type": "workload.submitted"})
        self._ids[name] = receipt.get("workload")
        if "error" in receipt:
            self._fail(name, receipt["error"])
        else:
            self._names.setdefault(receipt["workload"], name)

    def _finish(self, name: str) -> None:
        if not (workload := self._unfinished(name)):
            return
        if workload.shape.kind == "group":
            self._cancel(workload)
        elif _holds_all(workload.own_grant()):
            self.virtual.finish(workload.id)
        else:
            self._notices.append(f"{name} isn't running, so it is withdrawn.")
            self._cancel(workload)

    def _cancel(self, workload: Workload) -> None:
        self._publish({"type": "workload.cancelled", "workload": workload.id, "force": True})

    def _unfinished(self, name: str) -> Workload | None:
        if name not in self._ids:
            raise unknown("workload", name, self._ids)
        workload = self.virtual.cluster.workloads.get(self._ids[name] or WorkloadId(""))
        if workload is None:
            self._notices.append(f"{name} has ended already.")
        return workload

    def _note_failures(self) -> None:
        for event in self.virtual.events[self._events_seen :]:
            if event["type"] == "workload.ended" and event["outcome"] == "failed":
                self._fail(self._names[event["workload"]], event.get("reason", "no reason was given"))
        self._events_seen = len(self.virtual.events)

    def _fail(self, name: str, reason: str) -> None:
        self._failed.append(name)
        self._notices.append(f"{name} failed: {reason}")


def _stand_ins(written: dict[str, object]) -> dict[str, object]:
    """Values for the fields that a scenario may leave out, but that a real submission needs."""
    stand_ins: dict[str, object] = {} if "bundles" in written else {"resources": {}}
    if written.get("actor"):
        return stand_ins | {"payload": VIRTUAL_PROGRAM, "context": VIRTUAL_PROGRAM}
    if written.get("reserve") or written.get("external"):
        return stand_ins
    return stand_ins | {"command": [VIRTUAL_PROGRAM, "{}"]}


def _holds_all(grant: Grant | None) -> bool:
    return grant is not None and not grant.awaiting_exit and not grant.lost_bundles()
