"""Quota objects as the log holds them. Manifests and the short form both become these."""

from typing import Literal, NotRequired, TypedDict

QueueStrategy = Literal["StrictFIFO", "BestEffortFIFO", "BalancedFIFO", "Backfill"]
StopPolicy = Literal["None", "Hold", "HoldAndDrain"]
Fungibility = Literal["MayStopSearch", "TryNextFlavor"]
ObjectKind = Literal["flavors", "queues", "cohorts", "local_queues", "priority_classes"]

DEFAULT_QUEUE = "default"
DEFAULT_FLAVOR = "default"  # The short form's one flavor, which needs no declaring.
DEFAULT_GRACE_S = 10.0


class Taint(TypedDict):
    key: str
    value: str
    effect: str


class Toleration(TypedDict):
    """An empty key or effect matches all, and so does a value of None."""

    key: str
    value: str | None
    effect: str


class FlavorSpec(TypedDict):
    labels: dict[str, str]
    taints: list[Taint]
    tolerations: list[Toleration]


class QuotaSpec(TypedDict):
    flavor: str
    resource: str
    nominal: int
    borrow: NotRequired[int]
    lend: NotRequired[int]


class ResourceGroup(TypedDict):
    resources: list[str]
    flavors: list[str]


class MemberSpec(TypedDict):
    """All of a cohort, and what a queue has in common with one."""

    parent: str | None
    quotas: list[QuotaSpec]
    weight: int  # In thousandths.


class QueueSpec(MemberSpec):
    groups: list[ResourceGroup]
    open: bool  # The short form: a resource outside `groups` is borrowed if the tree lists it, and else not limited.
    strategy: QueueStrategy
    stop: StopPolicy
    within_queue: Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"]
    reclaim: Literal["Never", "LowerPriority", "Any"]
    borrow_within_cohort: bool
    max_priority_threshold: int | None
    when_can_borrow: Fungibility
    when_can_preempt: Fungibility
    preemption_over_borrowing: bool
    default_time_s: float | None
    max_time_s: float | None
    min_run_s: float  # How long this queue's work runs before it can be preempted.
    grace_s: float  # From SIGTERM to SIGKILL.
    users: NotRequired[list[str]]  # Who may submit to it: users, and groups after an @. Without it, all may.
    max_priority: NotRequired[int]  # The highest that they may give.
    per_user: NotRequired[dict[str, int]]  # The most of each resource that one user may hold in it.


class LocalQueueSpec(TypedDict):
    queue: str
    stop: StopPolicy


class Quotas(TypedDict, total=False):
    """Objects to create or replace, by name."""

    flavors: dict[str, FlavorSpec]
    queues: dict[str, QueueSpec]
    cohorts: dict[str, MemberSpec]
    local_queues: dict[str, LocalQueueSpec]
    priority_classes: dict[str, int]
    global_defaults: list[str]  # Those of `priority_classes` that have `globalDefault`.
    fair_sharing: bool
    admins: list[str]  # Users, and groups after an @.
    rq_user: str  # Who owns RQ's keys on a shared cluster.


def plain_queue() -> QueueSpec:
    """A short-form queue with nothing set, which the built-in queue is too."""
    return {
        "parent": None,
        "quotas": [],
        "weight": 1000,
        "groups": [],
        "open": True,
        "strategy": "Backfill",
        "stop": "None",
        "within_queue": "Never",
        "reclaim": "Never",
        "borrow_within_cohort": False,
        "max_priority_threshold": None,
        "when_can_borrow": "MayStopSearch",
        "when_can_preempt": "TryNextFlavor",
        "preemption_over_borrowing": False,
        "default_time_s": None,
        "max_time_s": None,
        "min_run_s": 0.0,
        "grace_s": DEFAULT_GRACE_S,
    }
