"""The reports that a node worker publishes. Its messages carry its incarnation as their sender.

These types are the only description of a report: mypy checks against them what the node's state machine writes, and
intake validates against them what arrives.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Annotated, Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic can't validate the standard library's.

from .ids import GrantId, WorkloadId
from .log import Ending
from .values.used import Used


class _ValidatedAs(NamedTuple):
    """Has pydantic validate a field as the named type of `values.fields`.

    That module is imported only when a validator is built, so that a node never loads pydantic.
    """

    field_type: str

    def __get_pydantic_core_schema__(self, source: object, build_schema: Callable[[object], object]) -> object:
        return build_schema(getattr(import_module(".values.fields", __package__), self.field_type))


_Name = Annotated[str, _ValidatedAs("Name")]
_Text = Annotated[str, _ValidatedAs("Text")]
_Count = Annotated[int, _ValidatedAs("Count")]
_Grant = Annotated[GrantId, _ValidatedAs("Count")]


class SlotCounts(TypedDict):
    """How many tasks a node can run at once. A task takes a slot of one kind or the other."""

    tasks: _Count
    zero_resource_tasks: _Count  # For tasks that ask for no resources, and are neither actors nor a gang's ranks.


class FoundTask(TypedDict):
    """A command that an earlier worker began, and whose end Redis may not have yet. It runs, or has left its exit."""

    grant: _Grant
    workload: Annotated[WorkloadId, _ValidatedAs("Name")]
    index: _Count
    rank: NotRequired[_Count]


class Join(TypedDict):
    type: Literal["node.joined"]
    node: _Name
    address: NotRequired[_Name]
    resources: Mapping[str, object]  # As an operator writes them, such as {"memory": "64Gi"}. Intake parses them,
    taints: NotRequired[Sequence[object]]  # and these too.
    labels: NotRequired[Annotated[dict[str, str], _ValidatedAs("Labels")]]
    slots: NotRequired[SlotCounts]
    protocol: NotRequired[_Count]  # See `orders.NODE_PROTOCOL`.
    # Names the machine's boot and the folder in which the worker looked for guards. If the node's last worker had the
    # same, this one takes its place, and a command that is not in `found` has either been reported or never begun.
    boot: NotRequired[_Name]
    found: NotRequired[list[FoundTask]]
    only_for: NotRequired[_Name]  # The worker's user, unless that is root. It can run no other owner's work.


class Left(TypedDict):
    type: Literal["node.left"]


WORKER_IS_DRAINING = "Its worker is draining."  # With any other reason in its own cordon, a node can start nothing.


class SelfCordon(TypedDict):
    """The node takes itself out of service, or puts itself back."""

    type: Literal["node.cordoned", "node.uncordoned"]
    reason: NotRequired[_Text]
    drain: NotRequired[bool]  # Have the scheduler move what runs here, as `cohortq drain` does.


class GpusOccupied(TypedDict):
    type: Literal["node.gpus_occupied"]
    devices: list[_Count]


class GpusFailed(TypedDict):
    type: Literal["node.gpus_failed"]
    devices: list[_Count]
    reason: _Text


class AccountsMissing(TypedDict):
    type: Literal["node.accounts_missing"]
    users: list[_Name]


class _AboutBundles(TypedDict):
    grant: _Grant
    bundles: list[_Count]


class Prepared(_AboutBundles):
    type: Literal["bundle.prepared"]
    port: NotRequired[_Count]
    address: NotRequired[_Name]  # If the order had a `peer`.


class PrepareRefused(_AboutBundles):
    type: Literal["bundle.refused"]
    reason: NotRequired[_Text]


class _AboutTasks(TypedDict):
    grant: _Grant
    workload: Annotated[WorkloadId, _ValidatedAs("Name")]
    indexes: list[_Count]
    rank: NotRequired[_Count]


class Started(_AboutTasks):
    type: Literal["task.started"]
    adopted: NotRequired[bool]  # An earlier worker began it, and may have said so already.


class Returned(_AboutTasks):
    """The node never began these tasks, and never will."""

    type: Literal["lease.returned"]


class Finished(_AboutTasks):
    type: Literal["task.finished"]
    exit_code: Annotated[int, _ValidatedAs("Int32")] | None
    seconds: NotRequired[Annotated[float, _ValidatedAs("Seconds")]]  # How long they ran, in all,
    used: NotRequired[Annotated[Used, _ValidatedAs("UsedFigures")]]  # and what they used.
    ending: NotRequired[Ending]
    reason: NotRequired[_Text]


Vote = Prepared | PrepareRefused  # The answer to a `prepare` order.
TaskReport = Started | Returned | Finished
Report = Join | Left | SelfCordon | GpusOccupied | GpusFailed | AccountsMissing | Vote | TaskReport
