"""Kueue's kinds of manifest, and the quota object that each becomes."""

from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from ..errors import suggestion
from ..quota_specs import ObjectKind
from ..values.fields import BadField, Int32, LabelValue, Name
from .kueue_specs import ClusterQueueSpec, CohortSpec, KueueFlavorSpec, KueueLocalQueueSpec, KueueSection
from .sections import context_of, validated
from .short_form import QueueRules

ANNOTATION_PREFIX = "cohortq/"

_RECORD = "it is Kubernetes' own record"
_BOOKKEEPING = (
    "creationTimestamp deletionGracePeriodSeconds deletionTimestamp finalizers generateName generation "
    "managedFields ownerReferences resourceVersion selfLink uid"
)
_ANNOTATED_FIELDS = {ANNOTATION_PREFIX + field.replace("_", "-"): field for field in QueueRules.model_fields}


class Metadata(KueueSection):
    IGNORED: ClassVar = dict.fromkeys(_BOOKKEEPING.split(), _RECORD) | {"labels": "nothing selects quota objects"}

    name: Name
    namespace: LabelValue = ""
    annotations: QueueRules = Field(default_factory=QueueRules)

    @field_validator("namespace")
    @classmethod
    def _notice_namespace(cls, namespace: str, info: ValidationInfo) -> str:
        if namespace:
            context_of(info).notice("namespace is ignored: there are no namespaces.")
        return namespace

    @field_validator("annotations", mode="before")
    @classmethod
    def _rules_in_annotations(cls, written: object, info: ValidationInfo) -> object:
        if not isinstance(written, dict):
            return written
        rules = {}
        for key, value in written.items():
            if key in _ANNOTATED_FIELDS:
                rules[_ANNOTATED_FIELDS[key]] = value
            elif str(key).startswith("cohortq"):
                raise BadField((key,), "there is no such annotation." + suggestion(key, _ANNOTATED_FIELDS))
            else:
                context_of(info).notice(f"annotations are ignored, unless they start with {ANNOTATION_PREFIX}.")
        try:
            return validated(QueueRules, rules, context_of(info))
        except BadField as error:
            key = next(key for key, field in _ANNOTATED_FIELDS.items() if field == error.path[0])
            raise BadField((key,), error.problem) from None


class Manifest(KueueSection):
    IGNORED: ClassVar = {"status": _RECORD}
    BECOMES: ClassVar[ObjectKind]  # The kind of quota object that it defines.

    kind: str
    metadata: Metadata

    def logged(self) -> Any:
        """The quota object, as the log holds it."""
        raise NotImplementedError


class KueueManifest(Manifest):
    api_version: Literal["kueue.x-k8s.io/v1beta1", "kueue.x-k8s.io/v1beta2"]


class ResourceFlavor(KueueManifest):
    BECOMES = "flavors"
    spec: KueueFlavorSpec = Field(default_factory=KueueFlavorSpec)

    def logged(self) -> Any:
        return self.spec.logged()


class ClusterQueue(KueueManifest):
    BECOMES = "queues"
    spec: ClusterQueueSpec = Field(default_factory=ClusterQueueSpec)

    def logged(self) -> Any:
        return self.spec.logged(self.metadata.annotations.queue_spec())


class LocalQueue(KueueManifest):
    BECOMES = "local_queues"
    spec: KueueLocalQueueSpec

    def logged(self) -> Any:
        return self.spec.logged()


class CohortManifest(KueueManifest):
    BECOMES = "cohorts"
    spec: CohortSpec = Field(default_factory=CohortSpec)

    def logged(self) -> Any:
        return self.spec.member()


class WorkloadPriorityClass(KueueManifest):
    IGNORED: ClassVar = Manifest.IGNORED | {"description": "it is not kept"}
    BECOMES = "priority_classes"
    value: Int32

    def logged(self) -> Any:
        return self.value


class PriorityClass(Manifest):
    IGNORED: ClassVar = WorkloadPriorityClass.IGNORED | {"preemptionPolicy": "a queue's own policy decides"}
    BECOMES = "priority_classes"
    api_version: Literal["scheduling.k8s.io/v1"]
    value: Int32
    global_default: bool = False

    def logged(self) -> Any:
        return self.value


KINDS: dict[str, type[Manifest]] = {
    "ResourceFlavor": ResourceFlavor,
    "ClusterQueue": ClusterQueue,
    "LocalQueue": LocalQueue,
    "Cohort": CohortManifest,
    "WorkloadPriorityClass": WorkloadPriorityClass,
    "PriorityClass": PriorityClass,
}
