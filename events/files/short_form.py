"""The short form: queues with one flavor, in a line each."""

from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from ..errors import Refused
from ..quota_specs import DEFAULT_FLAVOR, DEFAULT_GRACE_S, QueueSpec, QueueStrategy, QuotaSpec, plain_queue
from ..values.amounts import MILLI, Amounts, format_amount, parse_amounts
from ..values.fields import BadField, Duration, Int32, Name, UserName, Users, any_case
from .sections import Section, TimeLimit, Weight, context_of


def _quota(written: object) -> Amounts:
    if not isinstance(written, dict):
        raise Refused("it must map resources to amounts, such as {cpu: 8, gpu: 2}")
    return parse_amounts(written)


def _pairs(written: object) -> object:
    """An annotation can only be text, so `gpu=4, cpu=32` stands for a mapping."""
    if isinstance(written, str) and all("=" in pair for pair in written.split(",")):
        return {
            name.strip(): amount.strip() for name, _, amount in (pair.partition("=") for pair in written.split(","))
        }
    return written


Quota = Annotated[Amounts, BeforeValidator(_quota)]


class QueueRules(Section):
    """A queue's rules about time and about its users, which a manifest sets through annotations."""

    default_time: TimeLimit | None = None
    max_time: TimeLimit | None = None
    min_run_time: Duration = 0.0
    grace: Duration = DEFAULT_GRACE_S
    users: Users | None = None
    max_priority: Int32 | None = None
    per_user: Annotated[Quota, BeforeValidator(_pairs)] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _default_within_max(self) -> Self:
        if self.default_time and self.max_time and self.default_time > self.max_time:
            raise BadField(("default_time",), "it is longer than the queue's maximum time.")
        return self

    def queue_spec(self) -> QueueSpec:
        """A queue with these rules, and defaults for all else."""
        spec: QueueSpec = {
            **plain_queue(),
            "default_time_s": self.default_time,
            "max_time_s": self.max_time,
            "min_run_s": self.min_run_time,
            "grace_s": self.grace,
        }
        if self.users is not None:
            spec["users"] = self.users
        if self.max_priority is not None:
            spec["max_priority"] = self.max_priority
        if self.per_user:
            spec["per_user"] = self.per_user
        return spec


class ShortQueue(QueueRules):
    cohort: Name | None = None
    quota: Quota = Field(default_factory=dict)
    borrow: Quota = Field(default_factory=dict)
    lend: Quota = Field(default_factory=dict)
    weight: Weight = MILLI
    strategy: Annotated[QueueStrategy, any_case(QueueStrategy)] = "Backfill"
    reclaim: bool = False
    preempt: bool = False

    @model_validator(mode="before")
    @classmethod
    def _notice_empty_keys(cls, written: object, info: ValidationInfo) -> object:
        for key in cls.model_fields:
            if isinstance(written, dict) and key in written and written[key] is None:
                context_of(info).notice(f"A queue's {key} is left empty, which counts as not set.")
        return {} if written is None else written

    @model_validator(mode="after")
    def _limits_make_sense(self) -> Self:
        if self.cohort is None and (self.borrow or self.lend):
            raise BadField(("borrow" if self.borrow else "lend",), "only a queue in a cohort can borrow or lend.")
        for resource, lent in self.lend.items():
            if lent > (owned := self.quota.get(resource, 0)):
                lends, owns = format_amount(resource, lent), format_amount(resource, owned)
                raise BadField(("lend", resource), f"{lends} is more than the queue's quota of {owns}.")
        return self

    def logged(self) -> QueueSpec:
        resources = sorted(self.quota | self.borrow)
        return {
            **self.queue_spec(),
            "parent": self.cohort,
            "quotas": [self._quota_of(resource) for resource in resources],
            "weight": self.weight,
            "groups": [{"resources": resources, "flavors": [DEFAULT_FLAVOR]}] if resources else [],
            "strategy": self.strategy,
            "within_queue": "LowerPriority" if self.preempt else "Never",
            "reclaim": "Any" if self.reclaim else "Never",
        }

    def _quota_of(self, resource: str) -> QuotaSpec:
        quota: QuotaSpec = {"flavor": DEFAULT_FLAVOR, "resource": resource, "nominal": self.quota.get(resource, 0)}
        if resource in self.borrow:
            quota["borrow"] = self.borrow[resource]
        if resource in self.lend:
            quota["lend"] = self.lend[resource]
        return quota


class ShortForm(Section):
    IGNORED: ClassVar = {"jobs": "applying quotas submits nothing. Use `cohortq submit FILE`"}

    queues: dict[Name, ShortQueue] = Field(default_factory=dict)
    fair_sharing: bool | None = None
    admins: Users | None = None
    rq_user: UserName | None = None
