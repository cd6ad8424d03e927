"""The records that views are made of. They are plain JSON: ids are strings, and times are seconds since the epoch."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NotRequired, TypedDict

from ...events.ids import WorkloadId
from ...events.log import Ending, Kind, Reason, WorkloadSubmitted
from ...events.quota_specs import QueueStrategy, Taint
from ...events.values.amounts import MILLI, all_in_units, in_units, is_size
from ...events.values.arrays import Span

WorkloadState = Literal["pending", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[WorkloadState, ...] = ("running", "pending")
FINISHED: tuple[WorkloadState, ...] = ("succeeded", "failed", "cancelled")

Units = dict[str, int | float]  # CPUs, GPUs or bytes, by resource.


class RunRecord(TypedDict):
    """One attempt of one task, on one node. A gang has one for each rank, and a group one for each bundle."""

    index: int
    attempt: int
    grant: int
    node: str | None  # None for external work.
    started_at: float
    rank: NotRequired[int]
    devices: NotRequired[list[int]]
    ended_at: NotRequired[float]
    exit_code: NotRequired[int | None]
    ending: NotRequired[Ending]


class Wait(TypedDict):
    reason: Reason | None  # None once it has room, and is about to start.
    text: str


class WorkloadRecord(TypedDict):
    id: WorkloadId
    name: str | None
    user: str | None
    queue: str
    kind: Kind
    priority: int | str
    state: WorkloadState
    exit_code: int | None
    reason: str | None  # Why it ended as it did, or last went back to waiting.
    attempts: int  # The most that any of its tasks has had.
    nodes: list[str]  # Those of its latest attempt. For an array, all that ran a task.
    ran_on: list[str]  # Every node that started any attempt, sorted.
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    ended_seq: int | None
    submission: WorkloadSubmitted  # As logged, but for `each`, which can be large: see `Views.submission`.
    open_runs: dict[str, RunRecord]
    ended_runs: list[RunRecord]  # Only the latest. Any of `ran_on` may have run the earlier tasks of an array.
    tasks: NotRequired[dict[str, int]]  # An array's `total`, and how many are in each state.
    failed_indexes: NotRequired[list[Span]]
    shape: NotRequired[str]  # While it stands in line, the key of its shape's `Wait`.
    waits: NotRequired[Wait]  # Stored where the reason is its own. A reader fills in that of its shape.


class Gpu(TypedDict):
    device: int
    free: int | float
    occupied: bool  # By a process that we didn't start.
    jobs: list[str]


class NodeRecord(TypedDict):
    name: str
    state: Literal["ready", "cordoned", "dead"]
    reason: str | None  # Why it is cordoned.
    incarnation: str
    address: str
    capacity: Units
    free: Units  # All zero once it is dead.
    gpus: list[Gpu]
    running: int  # Grants.
    labels: dict[str, str]
    taints: list[Taint]


class QuotaUse(TypedDict):
    flavor: str
    resource: str
    nominal: int | float | None  # None where the resource isn't limited.
    used: int | float
    borrowed: int | float
    lendable: int | float  # What is idle, up to its lending limit.
    lent: NotRequired[int | float]  # Depends on its cohort-mates, so `with_loans` adds it.
    borrow_limit: int | float | None
    lend_limit: int | float | None


class QueueRecord(TypedDict):
    name: str
    cohort: str | None
    root: str | None  # The cohort at the top of its tree.
    strategy: QueueStrategy
    weight: float
    inactive: str | None  # Why it admits nothing.
    local_queues: list[str]
    pending: int
    running: int
    quotas: list[QuotaUse]


def runs_of(record: WorkloadRecord) -> list[RunRecord]:
    """Those that ended, and then those that go on."""
    return [*record["ended_runs"], *record["open_runs"].values()]


def clauses(parts: Iterable[str | None]) -> str:
    """Phrases and sentences as one line. Those that are empty are left out."""
    *first, last = [part for part in parts if part] or [""]
    return "; ".join([*(part.removesuffix(".") for part in first), last])


def indexes_text(spans: list[Span]) -> str:
    """Spans as `--array` takes them."""
    ranges = (range(*span) for span in spans)
    return ",".join(
        f"{each[0]}" if len(each) == 1 else f"{each[0]}-{each[-1]}" + (f":{each.step}" if each.step > 1 else "")
        for each in ranges
    )


_INTERNAL = frozenset(("submission", "open_runs", "ended_runs", "ended_seq", "ran_on", "shape"))


def described(record: WorkloadRecord) -> dict[str, Any]:
    """A workload as `show --json` and `list --json` print it."""
    submission = record["submission"]
    program, bundles = submission.get("program", {}), list(map(all_in_units, submission["bundles"]))
    shown = {key: value for key, value in record.items() if key not in _INTERNAL}
    shown.update(
        waits=record.get("waits"),
        command=program.get("command"),
        function=program.get("function"),
        chdir=program.get("chdir"),
        resources=bundles[0],
        bundles=bundles,
        time_s=submission.get("time_s"),
        after=submission.get("after", []),
        runs=runs_of(record),
    )
    if "failed_indexes" in record:
        shown["failed_indexes"] = indexes_text(record["failed_indexes"])
    return shown


def with_loans(queues: Iterable[QueueRecord]) -> list[QueueRecord]:
    """All queues by name, with what each has lent.

    Quota is borrowed from a tree and not from a queue, so a loan is shared out by what each has to lend.
    """
    ordered = sorted(queues, key=lambda queue: queue["name"])
    borrowed: Counter[tuple[str | None, str, str]] = Counter()
    lendable = borrowed.copy()
    for queue in ordered:
        for use in queue["quotas"]:
            pool = queue["root"], use["flavor"], use["resource"]
            borrowed[pool] += round(use["borrowed"] * MILLI)
            lendable[pool] += round(use["lendable"] * MILLI)

    def with_loan(root: str | None, use: QuotaUse) -> QuotaUse:
        pool = root, use["flavor"], use["resource"]
        lent = use["lendable"] * min(1, borrowed[pool] / (lendable[pool] or 1))
        return {**use, "lent": in_units(use["resource"], round(lent if is_size(use["resource"]) else lent * MILLI))}

    return [{**queue, "quotas": [with_loan(queue["root"], use) for use in queue["quotas"]]} for queue in ordered]
