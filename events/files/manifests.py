"""Kueue's manifests and the short form, as the quota objects that the log holds."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, cast

from .. import limits
from ..errors import Refused, suggestion
from ..quota_specs import MemberSpec, ObjectKind, Quotas
from ..values.fields import BadField
from .documents import Document
from .kueue import KINDS, Manifest, PriorityClass
from .sections import ReadingContext, validated
from .short_form import ShortForm

_KIND_WORDS: dict[str, ObjectKind] = {
    **{name.lower(): kind.BECOMES for name, kind in KINDS.items()},
    "flavor": "flavors",
    "rf": "flavors",
    "queue": "queues",
    "cq": "queues",
    "lq": "local_queues",
}


def to_quotas(documents: Sequence[Any]) -> tuple[Quotas, list[str]]:
    """The quota objects that the documents of an event or a scenario define, and notices.

    A `BadField`'s path starts with the document's index.
    """
    reader = _QuotaReader(ReadingContext())
    for number, document in enumerate(documents):
        try:
            reader.add(document)
        except BadField as error:
            raise error.within((number,)) from None
    return cast(Quotas, reader.quotas), list(reader.context.notices)


def quotas_in(documents: Sequence[Document]) -> tuple[Quotas, list[str]]:
    """The quota objects that files define, and notices. A time limit needs a unit, and a refusal names the line."""
    reader = _QuotaReader(ReadingContext(time_limits_need_units=True))
    for document in documents:
        with document.blamed():
            reader.add(document.value)
    return cast(Quotas, reader.quotas), list(reader.context.notices)


def object_kind(written: str) -> ObjectKind:
    """Read a kind as kubectl does: in any case, plural or abbreviated."""
    word = re.sub(r"[-_ ]", "", written.lower().partition(".")[0])
    for singular in (word, word.removesuffix("s"), word.removesuffix("es")):
        if singular in _KIND_WORDS:
            return _KIND_WORDS[singular]
    raise Refused(_no_such_kind(written))


def _no_such_kind(written: str) -> str:
    return f"cohortq has no kind {written[:80]!r}. It has {', '.join(KINDS)}.{suggestion(written[:80], KINDS, 0.7)}"


class _QuotaReader:
    """Collects the quota objects of documents. As with kubectl, the later of two definitions holds."""

    def __init__(self, context: ReadingContext) -> None:
        self.quotas: dict[str, Any] = {}
        self.context = context
        self._namespaces: dict[str, str] = {}  # Each LocalQueue's namespace.
        self._cohorts: dict[str, str] = {}  # Each cohort's first spelling, by its name in lower case.

    def add(self, document: Any) -> None:
        if isinstance(document, list):
            self._add_items(document)
        elif not isinstance(document, dict):
            raise BadField((), "it must be a Kueue manifest, or a map with `queues`.")
        elif not document.keys() & {"kind", "apiVersion", "metadata"}:
            self._add_short_form(validated(ShortForm, document, self.context))
        elif not isinstance(kind := document.get("kind"), str):
            raise BadField(("kind",), f"this field is required, and is one of {', '.join(KINDS)}.")
        elif kind.lower() == "list":
            if not isinstance(document.get("items"), list):
                raise BadField(("items",), "a List needs a list of manifests here.")
            self._add_items(document["items"], "items")
        elif kind == "Namespace":
            self.context.notice("A Namespace is ignored: there are no namespaces.")
        elif model := next((model for name, model in KINDS.items() if name.lower() == kind.lower()), None):
            self._add_manifest(validated(model, document, self.context))
        else:
            raise BadField(("kind",), _no_such_kind(kind))

    def _add_items(self, items: list[Any], *path: str) -> None:
        for number, item in enumerate(items):
            try:
                self.add(item)
            except BadField as error:
                raise error.within((*path, number)) from None

    def _add_short_form(self, short_form: ShortForm) -> None:
        for name, queue in short_form.queues.items():
            self._check_spelling(queue.cohort, "queues", name, "cohort")
            self._define("queues", name, spec := queue.logged())
            self._notice_tiny_memory(name, spec)
        self.quotas |= short_form.model_dump(exclude={"queues"}, exclude_none=True)

    def _add_manifest(self, manifest: Manifest) -> None:
        kind, metadata, spec = manifest.BECOMES, manifest.metadata, manifest.logged()
        if kind != "queues" and metadata.annotations.model_fields_set:
            raise BadField(("metadata", "annotations"), "only a ClusterQueue takes cohortq's annotations.")
        if kind in ("queues", "cohorts"):
            self._check_spelling(spec["parent"], "spec")
            self._notice_tiny_memory(metadata.name, spec)
        if kind == "local_queues":
            namespace = metadata.namespace or "default"
            first = self._namespaces.setdefault(metadata.name, namespace)
            if first != namespace and self.quotas[kind][metadata.name] != spec:
                raise BadField(
                    ("metadata", "name"),
                    f"the LocalQueues named {metadata.name} in the namespaces {first} and {namespace} differ. "
                    "cohortq has no namespaces, so rename one.",
                )
        self._define(kind, metadata.name, spec)
        if kind == "priority_classes":
            self._set_global_default(metadata.name, isinstance(manifest, PriorityClass) and manifest.global_default)

    def _set_global_default(self, name: str, is_default: bool) -> None:
        others = [other for other in self.quotas.pop("global_defaults", ()) if other != name]
        if defaults := [*others, name] if is_default else others:
            self.quotas["global_defaults"] = defaults

    def _check_spelling(self, cohort: str | None, *path: str) -> None:
        """Refuse two cohort names that differ only in case or trailing punctuation.

        A cohort exists as soon as it is named, so such a typo would silently separate queues that are meant to share.
        """
        if cohort is None:
            return
        first = self._cohorts.setdefault(unicodedata.normalize("NFKC", cohort).casefold().strip(" .,;"), cohort)
        if first != cohort:
            raise BadField(path, f"{cohort!r} and {first!r} would be two cohorts. Spell them alike, or further apart.")

    def _notice_tiny_memory(self, name: str, spec: MemberSpec) -> None:
        """Say so if a memory quota is too small for any process. It isn't refused, as external work can use it."""
        for quota in spec["quotas"]:
            if quota["resource"] == "memory" and 0 < (owned := quota["nominal"]) < limits.SMALLEST_MEMORY_BYTES:
                self.context.notice(f"{name} owns only {owned:,} bytes of memory. For gigabytes, write {owned}G.")

    def _define(self, kind: ObjectKind, name: str, spec: object) -> None:
        objects = self.quotas.setdefault(kind, {})
        if objects.get(name, spec) != spec:
            self.context.notice(f"{name} is defined more than once, and the last definition holds.")
        objects[name] = spec
