"""The `spec` of each of Kueue's kinds, in `v1beta1` and `v1beta2`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from .. import limits
from .. import quota_specs as quotas
from ..errors import Refused
from ..quota_specs import Fungibility, QueueStrategy, StopPolicy
from ..values.amounts import MILLI, format_amount, is_size, parse_amount, resource_name
from ..values.fields import BadField, FieldPath, Int32, Labels, LabelValue, Name, TaintModel, TolerationModel, any_case
from .sections import Section, Weight

_WithinQueue = Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"]
_Reclaim = Literal["Never", "LowerPriority", "Any"]
_BorrowPolicy = Literal["Never", "LowerPriority"]
_WhenCanBorrow = Literal["MayStopSearch", "TryNextFlavor", "Borrow"]
_WhenCanPreempt = Literal["MayStopSearch", "TryNextFlavor", "Preempt"]
_Preference = Literal["BorrowingOverPreemption", "PreemptionOverBorrowing"]

_Resource = Annotated[str, AfterValidator(resource_name)]
_Stop = Annotated[StopPolicy, any_case(StopPolicy)]
_Parent = Annotated[Name | None, BeforeValidator(lambda written: None if written == "" else written)]
_BOUNDED = Field(max_length=limits.CONSTRAINTS)


class KueueSection(Section):
    model_config = ConfigDict(alias_generator=to_camel)


class KueueTaint(KueueSection, TaintModel):
    IGNORED: ClassVar = {"timeAdded": "a taint evicts nothing"}


class KueueToleration(KueueSection, TolerationModel):
    IGNORED: ClassVar = {"tolerationSeconds": "a taint evicts nothing"}


class KueueFlavorSpec(KueueSection):
    LACKING: ClassVar = {"topologyName": "topology-aware scheduling"}

    node_labels: Labels = Field(default_factory=dict)
    node_taints: Annotated[list[KueueTaint], _BOUNDED] = Field(default_factory=list)
    tolerations: Annotated[list[KueueToleration], _BOUNDED] = Field(default_factory=list)

    def logged(self) -> quotas.FlavorSpec:
        return {
            "labels": self.node_labels,
            "taints": [taint.logged() for taint in self.node_taints],
            "tolerations": [toleration.logged() for toleration in self.tolerations],
        }


class ResourceQuota(KueueSection):
    name: _Resource
    nominal_quota: Any
    borrowing_limit: Any = None
    lending_limit: Any = None

    @model_validator(mode="after")
    def _parse_quantities(self) -> Self:
        for field in ("nominal_quota", "borrowing_limit", "lending_limit"):
            if (written := getattr(self, field)) is not None:
                try:
                    setattr(self, field, _quantity(self.name, written))
                except Refused as error:
                    raise BadField((to_camel(field),), str(error)) from None
        return self

    def logged(self, flavor: str) -> quotas.QuotaSpec:
        quota: quotas.QuotaSpec = {"flavor": flavor, "resource": self.name, "nominal": self.nominal_quota}
        if self.borrowing_limit is not None:
            quota["borrow"] = self.borrowing_limit
        if self.lending_limit is not None:
            quota["lend"] = self.lending_limit
        return quota


def _quantity(resource: str, written: object) -> int:
    """Read an amount, also in the form `1288490188800m`, as kubectl prints a size such as 1.2Gi.

    Elsewhere a size that ends in `m` is refused, as it may mean megabytes. With so many digits it can't.
    """
    if is_size(resource) and isinstance(written, str) and re.fullmatch(r"[0-9]{9,25}m", written):
        written = -(-int(written[:-1]) // MILLI)
    return parse_amount(resource, written)


class FlavorQuotas(KueueSection):
    name: Name
    resources: Annotated[list[ResourceQuota], _BOUNDED]


class KueueResourceGroup(KueueSection):
    covered_resources: Annotated[list[_Resource], Field(min_length=1), _BOUNDED]
    flavors: Annotated[list[FlavorQuotas], Field(min_length=1), _BOUNDED]

    @model_validator(mode="after")
    def _flavors_list_what_is_covered(self) -> Self:
        for number, flavor in enumerate(self.flavors):
            listed = [quota.name for quota in flavor.resources]
            if sorted(listed) != sorted(self.covered_resources):
                raise BadField(
                    ("flavors", number, "resources"),
                    f"it lists {', '.join(listed) or 'nothing'}, but coveredResources has "
                    f"{', '.join(self.covered_resources)}. The two must be the same.",
                )
        return self


class FairSharing(KueueSection):
    weight: Weight = MILLI


class KueueMemberSpec(KueueSection):
    """What a ClusterQueue and a Cohort have in common."""

    resource_groups: Annotated[list[KueueResourceGroup], _BOUNDED] = Field(default_factory=list)
    fair_sharing: FairSharing = Field(default_factory=FairSharing)

    @property
    def parent(self) -> str | None:
        raise NotImplementedError

    @model_validator(mode="after")
    def _nothing_twice(self) -> Self:
        seen = set()
        for number, group in enumerate(self.resource_groups):
            named = {"coveredResources": group.covered_resources, "flavors": [flavor.name for flavor in group.flavors]}
            for field, names in named.items():
                for position, name in enumerate(names):
                    if (field, name) in seen:
                        problem = f"{name} is listed twice, and can be in only one resource group, once."
                        raise BadField(("resourceGroups", number, field, position), problem)
                    seen.add((field, name))
        return self

    @model_validator(mode="after")
    def _limits_need_a_parent(self) -> Self:
        for path, _, quota in self._quotas():
            for field, limit in ("borrowingLimit", quota.borrowing_limit), ("lendingLimit", quota.lending_limit):
                if limit is not None and self.parent is None:
                    raise BadField((*path, field), "there is no cohort above it to borrow from or lend to.")
        return self

    def _quotas(self) -> list[tuple[FieldPath, str, ResourceQuota]]:
        return [
            (("resourceGroups", group_number, "flavors", flavor_number, "resources", number), flavor.name, quota)
            for group_number, group in enumerate(self.resource_groups)
            for flavor_number, flavor in enumerate(group.flavors)
            for number, quota in enumerate(flavor.resources)
        ]

    def member(self) -> quotas.MemberSpec:
        return {
            "parent": self.parent,
            "quotas": [quota.logged(flavor) for _, flavor, quota in self._quotas()],
            "weight": self.fair_sharing.weight,
        }


class CohortSpec(KueueMemberSpec):
    parent_name: _Parent = None

    @property
    def parent(self) -> str | None:
        return self.parent_name


class BorrowWithinCohort(KueueSection):
    policy: Annotated[_BorrowPolicy, any_case(_BorrowPolicy)] = "Never"
    max_priority_threshold: Int32 | None = None


class KueuePreemption(KueueSection):
    within_cluster_queue: Annotated[_WithinQueue, any_case(_WithinQueue)] = "Never"
    reclaim_within_cohort: Annotated[_Reclaim, any_case(_Reclaim)] = "Never"
    borrow_within_cohort: BorrowWithinCohort = Field(default_factory=BorrowWithinCohort)

    @model_validator(mode="after")
    def _borrowing_needs_reclaim(self) -> Self:
        if self.borrow_within_cohort.policy != "Never" and self.reclaim_within_cohort == "Never":
            raise BadField(("borrowWithinCohort",), "it needs a reclaimWithinCohort other than Never.")
        return self


class FlavorFungibility(KueueSection):
    when_can_borrow: Annotated[_WhenCanBorrow, any_case(_WhenCanBorrow)] = "MayStopSearch"
    when_can_preempt: Annotated[_WhenCanPreempt, any_case(_WhenCanPreempt)] = "TryNextFlavor"
    preference: Annotated[_Preference, any_case(_Preference)] | None = None

    @model_validator(mode="after")
    def _preference_needs_a_full_search(self) -> Self:
        if self.preference and not self.when_can_borrow == self.when_can_preempt == "TryNextFlavor":
            raise BadField(("preference",), "it needs both whenCanBorrow and whenCanPreempt to be TryNextFlavor.")
        return self


def _in_v1beta2(word: str) -> Fungibility:
    """Map v1beta1's `Borrow` and `Preempt` to their later name."""
    return "TryNextFlavor" if word == "TryNextFlavor" else "MayStopSearch"


class AdmissionScope(KueueSection):
    admission_mode: LabelValue = "NoAdmissionFairSharing"

    @model_validator(mode="after")
    def _must_be_off(self) -> Self:
        if self.admission_mode != "NoAdmissionFairSharing":
            raise Refused("cohortq has no admission fair sharing, so admissions would differ. Remove it")
        return self


class ClusterQueueSpec(KueueMemberSpec):
    IGNORED: ClassVar = {"namespaceSelector": "there are no namespaces, so anyone may use the queue"}
    LACKING: ClassVar = {
        "admissionChecks": "admission checks",
        "admissionChecksStrategy": "admission checks",
        "concurrentAdmissionPolicy": "concurrent admission",
    }

    cohort: _Parent = None
    cohort_name: _Parent = None
    queueing_strategy: Annotated[QueueStrategy, any_case(QueueStrategy)] = "BestEffortFIFO"
    stop_policy: _Stop = "None"
    preemption: KueuePreemption = Field(default_factory=KueuePreemption)
    flavor_fungibility: FlavorFungibility = Field(default_factory=FlavorFungibility)
    admission_scope: AdmissionScope | None = None

    @property
    def parent(self) -> str | None:
        return self.cohort_name or self.cohort

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.cohort not in (None, self.parent):
            raise BadField(("cohort",), "it is the older name of cohortName, and the two disagree.")
        for path, _, quota in self._quotas():
            if (quota.lending_limit or 0) > quota.nominal_quota:
                lends, owns = (format_amount(quota.name, each) for each in (quota.lending_limit, quota.nominal_quota))
                raise BadField((*path, "lendingLimit"), f"{lends} is more than the nominalQuota of {owns}.")
        return self

    def logged(self, timed: quotas.QueueSpec) -> quotas.QueueSpec:
        preemption, fungibility = self.preemption, self.flavor_fungibility
        return {
            **timed,
            **self.member(),
            "groups": [
                {"resources": group.covered_resources, "flavors": [flavor.name for flavor in group.flavors]}
                for group in self.resource_groups
            ],
            "open": False,
            "strategy": self.queueing_strategy,
            "stop": self.stop_policy,
            "within_queue": preemption.within_cluster_queue,
            "reclaim": preemption.reclaim_within_cohort,
            "borrow_within_cohort": preemption.borrow_within_cohort.policy != "Never",
            "max_priority_threshold": preemption.borrow_within_cohort.max_priority_threshold,
            "when_can_borrow": _in_v1beta2(fungibility.when_can_borrow),
            "when_can_preempt": _in_v1beta2(fungibility.when_can_preempt),
            "preemption_over_borrowing": fungibility.preference == "PreemptionOverBorrowing",
        }


class KueueLocalQueueSpec(KueueSection):
    IGNORED: ClassVar = {"fairSharing": "a LocalQueue's weight counts only in admission fair sharing"}

    cluster_queue: Name
    stop_policy: _Stop = "None"

    def logged(self) -> quotas.LocalQueueSpec:
        return {"queue": self.cluster_queue, "stop": self.stop_policy}
