"""The events that a node worker publishes. Its messages carry its incarnation as their sender."""

from typing import Annotated, Literal

from pydantic import Field

from . import limits
from .log import Ending
from .values.fields import Capacity, Count, Int32, Labels, Model, Name, Taints, Text


class Report(Model):
    pass


class Join(Report):
    type: Literal["node.joined"]
    node: Name
    address: Name = "127.0.0.1"
    resources: Capacity
    labels: Labels = Field(default_factory=dict)
    taints: Taints = Field(default_factory=list)


class Left(Report):
    type: Literal["node.left"]


class Unfit(Report):
    """The node takes itself out of service, or back."""

    type: Literal["node.cordoned", "node.uncordoned"]
    reason: Text = ""


class GpusOccupied(Report):
    type: Literal["node.gpus_occupied"]
    devices: list[Count]


class Vote(Report):
    type: Literal["bundle.prepared", "bundle.refused"]
    grant: Count
    bundles: list[Count]
    port: Count | None = None
    reason: Text | None = None


class TaskReport(Report):
    grant: Count
    workload: Name
    indexes: list[Count]
    rank: Count | None = None


class Started(TaskReport):
    type: Literal["task.started"]


class Returned(TaskReport):
    type: Literal["lease.returned"]


class Finished(TaskReport):
    type: Literal["task.finished"]
    exit_code: Int32 | None
    seconds: Annotated[float, Field(ge=0, le=limits.DURATION_S)] | None = None
    ending: Ending | None = None
    reason: Text | None = None


REPORTS: dict[str, type[Report]] = {
    "node.joined": Join,
    "node.left": Left,
    "node.cordoned": Unfit,
    "node.uncordoned": Unfit,
    "node.gpus_occupied": GpusOccupied,
    "bundle.prepared": Vote,
    "bundle.refused": Vote,
    "task.started": Started,
    "lease.returned": Returned,
    "task.finished": Finished,
}
