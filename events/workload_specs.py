"""What a workload needs and what it runs, in the form that the log, orders and snapshots all have."""

from typing import Literal, NotRequired, TypedDict

from .ids import GrantId, WorkloadId
from .quota_specs import Toleration
from .values.amounts import Amounts
from .values.file_patterns import FilePatterns

Kind = Literal["command", "call", "actor", "rq", "group", "external"]
Spread = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]
# The variables that a job took along from its submitter, and those that were given on purpose, which win. A
# stored script is as private as those, and is kept with them, as {"text": …}.
EnvironmentPart = Literal["inherited", "given", "script"]
EnvironmentParts = dict[EnvironmentPart, dict[str, str]]

KIND_NOUNS: dict[Kind, str] = {
    "command": "a command",
    "call": "a call",
    "actor": "an actor",
    "rq": "an RQ job",
    "group": "a group",
    "external": "external work",
}

DEFAULT_RESTARTS = 3


class Affinity(TypedDict):
    node: str
    spill_on_busy: bool
    spill_on_failure: bool
    fail_on_busy: bool


class Requirements(TypedDict):
    """What decides when and where a workload can run. Workloads with equal needs have one shape."""

    kind: Kind
    queue: str
    priority: NotRequired[int | str]
    bundles: list[Amounts]
    strategy: NotRequired[Spread]
    selector: NotRequired[dict[str, list[str]]]
    tolerations: NotRequired[list[Toleration]]
    affinity: NotRequired[Affinity]
    time_s: NotRequired[float]
    group: NotRequired[WorkloadId]
    bundle: NotRequired[int]
    uninterruptible: NotRequired[bool]  # It has no time limit and no restart, so it starts on no node with a window.
    owner: NotRequired[str]  # Only on a shared cluster: the user as whom it runs. So no lease mixes users.
    caller: NotRequired[GrantId]  # That of the running job that submitted it, which may lend it CPUs.


class WarningSignal(TypedDict):
    """What a command's main process is sent before its time limit, and when it is preempted or drained."""

    name: str  # Such as "USR1". Numbers differ between systems.
    before_s: float
    to_srun: NotRequired[bool]  # It goes to each `srun` that the command has started instead, and so to their tasks.


class CallerStreams(TypedDict):
    """A command's stdin, stdout and stderr are those of the caller of `run`, and none of them is stored."""

    terminal: tuple[int, int] | None  # Its first rows and columns. With None, they are pipes.


class Program(TypedDict, total=False):
    """What a node needs in order to run a workload. The scheduler only passes it on."""

    command: list[str]
    chdir: str
    env: bool  # Whether it has an environment, which is stored apart from the log.
    env_parts: list[EnvironmentPart]  # Those that it has. The first release stored the two as one.
    signal: WarningSignal
    # It runs as Slurm's batch jobs do: with Slurm's variables, and on rank 0 alone, while other ranks hold their nodes.
    batch: Literal["job", "array"]
    files: FilePatterns
    caller: CallerStreams  # Of a gang, only rank 0 has these.
    payload: str  # Names what a call, an actor or an RQ job runs.
    context: str  # Names the interpreter, directory and environment that runs it.
    function: str  # For listings. A batch of calls has that of its first.
    max_concurrency: int  # How many of an actor's calls may run at once.
