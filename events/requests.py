"""The events that producers publish, as they write them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from . import limits
from .errors import Refused
from .values.durations import parse_duration, split_sign
from .values.fields import (
    BadField,
    Bundle,
    Capacity,
    Count,
    Duration,
    Int32,
    Labels,
    LabelValue,
    Model,
    Name,
    Taints,
    Text,
    Tolerations,
    UserName,
    WorkloadLabels,
    any_case,
)
from .values.scripts import parse_script
from .workload_specs import DEFAULT_RESTARTS, EnvironmentParts, Spread

VIRTUAL_PROGRAM = "virtual"  # The command or payload of a scenario's workload that names none. It starts no process.


def _listed(written: object) -> object:
    return written if isinstance(written, list) else [written]


def _arguments(written: object) -> object:
    if isinstance(written, str):
        raise Refused('it must be a list of arguments, as no shell reads it. For a shell, write ["sh", "-c", "…"]')
    return written


def _priority(written: object) -> object:
    """Read a priority: a whole number, also as text or a float, or else the name of a priority class."""
    if isinstance(written, str) and written.strip().lstrip("+-").isdecimal() and len(written) < 20:
        written = int(written)
    if isinstance(written, float) and written.is_integer():
        written = int(written)
    if isinstance(written, bool) or not isinstance(written, int | str):
        raise Refused("it must be a whole number or the name of a priority class")
    if isinstance(written, int) and abs(written) >= 1 << 31:
        raise Refused("it must fit 32 bits")
    return written


def _limit_or_change(written: object) -> str:
    """Check a time limit, or a change of one. Only text can have a sign, so that a negative number is an error."""
    parse_duration(split_sign(written)[1] if isinstance(written, str) else written)
    return str(written)


def _text_or_number(written: object) -> object:
    if isinstance(written, bool) or not isinstance(written, int | float | str):
        raise Refused('it must be a time, such as "18:00" or "in 2h", or seconds since the epoch')
    return written


def _names_without_values(written: object) -> object:
    """Refuse NAME=VALUE as a name before any other check can quote it, as a rejection is public."""
    if isinstance(written, dict) and "=" in "".join(map(str, written)):
        name = next(str(name) for name in written if "=" in str(name)).partition("=")[0]
        raise Refused(f"the name {name[:80]!r} is followed by `=`, which no name can hold")
    return written


Variables = Annotated[dict[Name, Text], BeforeValidator(_names_without_values)]
Priority = Annotated[int | Name, BeforeValidator(_priority)]
OneOrMore = BeforeValidator(_listed, list[str] | str)
Jobs = Annotated[list[Name], Field(max_length=limits.DEPENDENCIES), OneOrMore]
TimeAhead = Annotated[float | str, BeforeValidator(_text_or_number)]
FilePattern = Annotated[Text, Field(min_length=1)]
Cells = Annotated[int, Field(ge=0, le=0xFFFF)]


class Request(Model):
    key: Name | None = Field(None, description="An event with a key that was seen before is not accepted again.")
    user: Name | None = None


class JobRequest(Request):
    """A request about one workload."""

    workload: Name = Field(description="An id, the name of one of the sender's own jobs, or USER/NAME.")


class AffinityModel(Model):
    node: Name
    soft: bool = Field(False, description="Sets both spill flags.")
    spill_on_busy: bool = False
    spill_on_failure: bool = False
    fail_on_busy: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.soft:
            self.spill_on_busy = self.spill_on_failure = True
        if self.spill_on_busy and self.fail_on_busy:
            raise Refused("work can't both spill and fail when its node is busy")
        return self


class Submit(Request):
    """Run a command, reserve a group, or take quota for work that runs elsewhere."""

    type: Literal["workload.submitted"] = "workload.submitted"
    name: Name | None = None
    labels: WorkloadLabels | None = Field(None, description="The user's own, by which to select and total jobs.")
    queue: Name | None = None
    priority: Priority | None = Field(None, description="If absent, the class with `globalDefault`, or else 0.")
    held: bool = False
    after: Jobs | None = Field(None, description="Jobs, or tasks such as sweep[7], that must have succeeded.")
    after_any: Jobs | None = Field(None, description="Those that must have ended, with any outcome.")
    after_failure: Jobs | None = Field(None, description="Those that must have failed or been cancelled.")
    after_start: Jobs | None = Field(None, description="Those that must have started or ended.")
    after_each: Annotated[list[Name], Field(max_length=limits.ARRAYS_IN_AFTER_EACH), OneOrMore] | None = Field(
        None, description="Arrays in which, for each of its tasks, the task of the same index must have succeeded."
    )
    after_by_index: Annotated[dict[Count, Jobs], Field(max_length=limits.DEPENDENCIES)] | None = Field(
        None, description="For single tasks of this array, by index, what must have succeeded. [3] is its own task 3."
    )
    after_futures: Name | None = Field(
        None, description="In words, what only its `client` can wait for. An update with `futures` ends that wait."
    )
    singleton: bool = Field(False, description="Its user's earlier jobs of the same name must have ended.")
    begin: TimeAhead | None = Field(None, description="The earliest start: 18:00, in 2h, or seconds since the epoch.")

    command: Annotated[list[Text], Field(min_length=1), BeforeValidator(_arguments)] | None = None
    script: Annotated[str, AfterValidator(parse_script)] | None = Field(
        None, description="Text that starts with #!. It stays out of the log, and `command` is its name and arguments."
    )
    chdir: Text | None = None
    output: FilePattern | None = Field(None, description="A file that gets its output too, such as logs/%x-%j.out.")
    error: FilePattern | None = Field(None, description="The same for stderr, which otherwise goes to `output`.")
    append: bool = Field(False, description="Add to those files. Otherwise each attempt empties them.")
    stdin: bool = Field(False, description="Its streams are its caller's. `cohortq run --stdin` sets this.")
    terminal: tuple[Cells, Cells] | None = Field(None, description="The same, on a terminal of these rows and columns.")
    env: Variables | None = Field(None, description="Its variables. They stay out of the log, and with its record.")
    inherited_env: Variables | None = Field(
        None,
        description="More variables, over which `env` wins. They go when it succeeds, or else 7 days after its end.",
    )
    array: str | None = Field(None, description="Indexes, such as 0-499%8.")
    each: Annotated[list[Text], Field(min_length=1, max_length=limits.ARRAY_TASKS)] | None = None
    throttle: Annotated[Count, Field(ge=1)] | None = None
    time: Annotated[Duration, Field(gt=0)] | None = None
    retries: Count = 0
    restarts: Count = DEFAULT_RESTARTS
    lost_after: Duration | None = Field(None, description="How long its node may be silent before it is lost.")
    signal: Text | None = Field(None, description="A warning before its time limit, such as USR1@5m.")
    batch: bool = Field(False, description="Run the command on rank 0 alone, with Slurm's variables, as sbatch does.")

    resources: Bundle | None = Field(None, description="One CPU if absent. An actor then asks for nothing.")
    replicas: Annotated[int, Field(ge=1, le=limits.BUNDLES)] | None = None
    bundles: Annotated[list[Bundle], Field(min_length=1, max_length=limits.BUNDLES)] | None = None
    strategy: Annotated[Spread, any_case(Spread)] = "PACK"
    selector: (
        Annotated[
            dict[Name, Annotated[list[LabelValue], Field(min_length=1), OneOrMore]],
            Field(max_length=limits.CONSTRAINTS),
        ]
        | None
    ) = None
    tolerations: Tolerations | None = None
    affinity: AffinityModel | None = None
    group: Name | None = None
    bundle: Count | None = None

    reserve: bool = Field(False, description="A placement group: it holds its bundles and runs nothing.")
    external: bool = Field(False, description="It takes quota only. Its producer reports `task.finished`.")
    actor: bool = False
    max_concurrency: Annotated[Count, Field(ge=1, le=limits.CALLS_AT_ONCE_IN_ACTOR)] | None = None
    rq: bool = False
    payload: Name | None = None
    context: Name | None = None
    function: Name | None = None
    caller: tuple[Name, Count] | None = Field(None, description="The job and index of the task that submits this call.")
    client: Name | None = None
    detached: bool = False

    @model_validator(mode="after")
    def _enough_memory_for_a_process(self) -> Self:
        for bundle in self.bundles or [self.resources or {}]:
            if 0 < (asked := bundle.get("memory", 0)) < limits.SMALLEST_MEMORY_BYTES and self._starts_a_process():
                raise BadField(
                    ("bundles",) if self.bundles else ("resources", "memory"),
                    f"{asked:,} bytes of memory are too few to run in, and the least is 1Mi. "
                    f"A number alone is bytes: for megabytes write {asked}M, and for gigabytes {asked}G.",
                )
        return self

    def environment_parts(self) -> EnvironmentParts:
        parts: EnvironmentParts = {} if self.inherited_env is None else {"inherited": self.inherited_env}
        if self.env is not None:
            parts["given"] = self.env
        if self.script is not None:
            parts["script"] = {"text": self.script}
        return parts

    def _starts_a_process(self) -> bool:
        return (self.command[0] if self.command else self.payload) not in (None, VIRTUAL_PROGRAM)


class Cancel(JobRequest):
    """Cancel a workload, or some of its tasks. For a group, remove it."""

    type: Literal["workload.cancelled"]
    indexes: list[Count] | None = None
    only_unstarted: bool = Field(False, description="Of `indexes`, spare those that have run or that a node has.")
    force: bool = Field(False, description="Needed when `user` is not the workload's.")


class Update(JobRequest):
    """Hold, release or reprioritise a workload, or change its time limit."""

    type: Literal["workload.updated"]
    priority: Priority | None = None
    held: bool | None = None
    owner_may_release: bool = Field(False, description="Without it, only an admin can lift an admin's hold.")
    time: Annotated[str, BeforeValidator(_limit_or_change, float | str)] | None = Field(
        None, description="The new limit, such as 12h, or a change of it, such as +2h or -30m."
    )
    futures: Literal["succeeded", "failed"] | None = Field(None, description="What became of its `after_futures`.")
    force: bool = Field(False, description="Needed for `time` when `user` is not the workload's.")


class Requeue(JobRequest):
    """Stop a workload's running tasks, or some of them, and have them start again. That spends no restart."""

    type: Literal["workload.requeued"]
    indexes: list[Count] | None = None
    force: bool = Field(False, description="Needed when `user` is not the workload's.")


class SendSignal(JobRequest):
    """Send a signal to the main process of a command's running tasks, or of some of them."""

    type: Literal["workload.signalled"]
    signal: Name = Field(description="A name such as USR1, or a number.")
    indexes: list[Count] | None = None
    all_processes: bool = Field(False, description="Send it to every process of each task.")
    force: bool = Field(False, description="Needed when `user` is not the workload's.")


class FinishExternal(JobRequest):
    """Report the end of an external workload."""

    type: Literal["task.finished"]
    exit_code: Int32 = 0
    index: Count | None = None
    grant: Count | None = Field(None, description="That of its `task.started`. Needed once there was more than one.")
    reason: Text | None = Field(None, description="Why it failed.")


class RenewGrant(JobRequest):
    """Move the time limit of one attempt of an external workload, as a sign that its worker is alive."""

    type: Literal["grant.renewed"]
    grant: Count = Field(description="That of the attempt's `task.started`.")
    time: Annotated[Duration, Field(gt=0)] | None = Field(
        None, description="How long it may go on from now. If absent, the workload's own `time`."
    )


class AwaitActor(JobRequest):
    """Say which task a Python client's unanswered calls to an actor hold up, so that it lends to the actor's calls."""

    type: Literal["actor.awaited"]
    client: Name
    caller: tuple[Name, Count] | None = Field(None, description="Its job and index. If absent, the wait is over.")


class ApplyQuotas(Request):
    """Create or replace quota objects, all or none."""

    type: Literal["quotas.applied"]
    manifests: list[dict[str, Any]] = Field([], description="Kueue manifests, or documents of the short form.")
    queues: dict[str, Any] | None = Field(None, description="The short form.")
    fair_sharing: bool | None = None
    admins: list[Name] | None = Field(None, description="Users and @groups, in the place of the earlier list.")
    rq_user: Name | None = Field(None, description="The user who owns RQ's keys on a shared cluster.")


class DeleteQuotas(Request):
    type: Literal["quotas.deleted"]
    kind: Name
    name: Name


class ChangeCapacity(Request):
    """Set the resources that it names, on a known node."""

    type: Literal["node.capacity_changed"]
    node: Name
    resources: Capacity
    labels: Labels | None = None
    taints: Taints | None = None


class Cordon(Request):
    """Place no new work on a node. With `drain`, also move what it runs. With `from` or `for`, plan a window."""

    type: Literal["node.cordoned"]
    node: Name
    reason: Text = ""
    drain: bool = False
    starts: TimeAhead | None = Field(
        None, alias="from", description="When maintenance begins: 18:00, in 2h, ISO 8601, or seconds since the epoch."
    )
    lasts: Annotated[Duration, Field(gt=0)] | None = Field(
        None, alias="for", description="How long maintenance lasts. If absent, until the node is uncordoned."
    )


class Uncordon(Request):
    """Lift a cordon and end maintenance that is under way. If there is neither, cancel planned maintenance."""

    type: Literal["node.uncordoned"]
    node: Name


class Leave(Request):
    """End a client's calls, actors and groups, except the detached."""

    type: Literal["client.left"]
    client: Name


class IdentifyUser(Request):
    """Give a user an account on a shared cluster, and say which Unix groups they are in."""

    type: Literal["user.identified"]
    name: UserName
    groups: Annotated[list[Name], Field(max_length=limits.GROUPS_OF_USER)] = Field([])


class RevokeToken(Request):
    """End all tokens that a user of a shared cluster has had so far."""

    type: Literal["token.revoked"]
    name: Name


REQUESTS: dict[str, type[Request]] = {
    "workload.submitted": Submit,
    "workload.cancelled": Cancel,
    "workload.updated": Update,
    "workload.requeued": Requeue,
    "workload.signalled": SendSignal,
    "task.finished": FinishExternal,
    "grant.renewed": RenewGrant,
    "actor.awaited": AwaitActor,
    "quotas.applied": ApplyQuotas,
    "quotas.deleted": DeleteQuotas,
    "node.capacity_changed": ChangeCapacity,
    "node.cordoned": Cordon,
    "node.uncordoned": Uncordon,
    "client.left": Leave,
    "user.identified": IdentifyUser,
    "token.revoked": RevokeToken,
}
