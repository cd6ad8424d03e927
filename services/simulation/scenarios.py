"""Scenarios as people write them, and the check of what they expect."""

from collections.abc import Iterator
from typing import Annotated, Self, TypedDict

from pydantic import AfterValidator, Field, field_validator, model_validator

from ...events.errors import Refused, suggestion
from ...events.files.documents import Document
from ...events.files.sections import Section, validated
from ...events.requests import OneOrMore, Submit
from ...events.values.amounts import resource_name
from ...events.values.fields import BadField, Count, Duration, FieldPath, Name, Text

_Names = Annotated[list[Name], OneOrMore]


class ScenarioState(TypedDict):
    running: list[str]
    pending: list[str]
    failed: list[str]
    flavors: dict[str, dict[str, str]]
    nodes: dict[str, list[str | None]]


class Expectation(Section):
    running: _Names | None = None
    pending: _Names | None = None
    failed: _Names | None = None
    flavors: dict[Name, dict[Annotated[str, AfterValidator(resource_name)], Name]] = Field(default_factory=dict)
    nodes: dict[Name, list[Annotated[list[Name | None], OneOrMore]]] = Field(default_factory=dict)
    distinct: dict[Name, Count] = Field(default_factory=dict)

    def differences(self, state: ScenarioState) -> Iterator[str]:
        for key, expected, found in (
            ("running", self.running, state["running"]),
            ("pending", self.pending, state["pending"]),
            ("failed", self.failed, state["failed"]),
        ):
            if expected is not None and set(expected) != set(found):
                yield f"{key}: expected {sorted(expected)}, got {sorted(found)}"
        for name, flavors in self.flavors.items():
            if state["flavors"].get(name) != flavors:
                yield f"flavors of {name}: expected {flavors}, got {state['flavors'].get(name, {})}"
        for name, allowed in self.nodes.items():
            nodes = state["nodes"].get(name, [])
            if len(nodes) != len(allowed) or any(node not in some for node, some in zip(nodes, allowed, strict=True)):
                yield f"nodes of {name}: expected among {allowed}, got {nodes}"
        for name, count in self.distinct.items():
            if len(set(nodes := state["nodes"].get(name, [])) - {None}) != count:
                yield f"distinct nodes of {name}: expected {count}, got {nodes}"


class Deletion(Section):
    kind: Name
    name: Name


class NodeChange(Section):
    """A node that joins or changes. Its values are checked later, by the cluster, as a real node's are."""

    name: Name
    resources: object
    labels: object = None
    taints: object = None


class Step(Section):
    apply: Annotated[list[object], OneOrMore] | None = None
    delete: Deletion | None = None
    node: NodeChange | None = None
    submit: dict[str, object] | None = None
    finish: Name | None = None
    cancel: Name | None = None
    kill: Name | None = None
    wait: Duration | None = None
    expect: Expectation | None = None

    @field_validator("submit")
    @classmethod
    def _named_and_spelt_right(cls, workload: dict[str, object]) -> dict[str, object]:
        """Refuse an unknown field or a missing name. Values are left to the cluster, whose refusal may be expected."""
        for field in workload:
            if field not in Submit.model_fields:
                raise BadField((field,), "there is no such field." + suggestion(field, Submit.model_fields, 0.6))
        if not isinstance(workload.get("name"), str | int | float):
            raise BadField(("name",), "a scenario's workload needs a name.")
        return {field: value for field, value in workload.items() if value is not None} | {
            "name": str(workload["name"])
        }

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if len(self.model_fields_set - {"expect"}) != 1:
            raise Refused(f"a step has exactly one of {', '.join(list(Step.model_fields)[:-1])}")
        return self

    @property
    def action(self) -> str:
        [action] = self.model_fields_set - {"expect"}
        return action


class Scenario(Section):
    name: Name = "scenario"
    about: Text = ""
    fair_sharing: bool = False
    steps: list[Step]


def scenarios_in(document: Document) -> Iterator[tuple[FieldPath, Scenario]]:
    """The scenarios of a document, which is one scenario or a list of them, each with its path there."""
    listed = isinstance(document.value, list)
    for number, written in enumerate(document.value if listed else [document.value]):
        path = (number,) if listed else ()
        try:
            if isinstance(written, dict) and "steps" not in written and written.keys() & {"kind", "queues", "jobs"}:
                raise BadField((), "this is no scenario, as it has no `steps`. Quotas go in a step's `apply`.")
            yield path, validated(Scenario, written)
        except BadField as error:
            raise document.refusal(error.within(path)) from None
