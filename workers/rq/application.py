"""An RQ application: the settings that `rq worker` would have been given, and the classes that they name."""

import json
import os
from dataclasses import asdict, dataclass, fields
from importlib import import_module
from secrets import token_hex
from typing import Any, Self

from ...events.errors import Refused, unknown
from ...events.transport.connection import Link


@dataclass(frozen=True)
class Application:
    queues: tuple[str, ...]
    preload: tuple[str, ...] = ()
    job_class: str | None = None
    queue_class: str | None = None
    serializer: str | None = None
    exception_handlers: tuple[str, ...] = ()
    result_ttl_s: int | None = None
    reuse_process: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(text).items()
        }
        return cls(**settings)

    def __setstate__(self, values: list[object]) -> None:
        """Load the pickle with which cohortq 0.1 left jobs waiting. It lists the fields in order.

        The last was `fork_each_job`. Nobody could ask for reuse then, so those jobs are forked whatever it says.
        """
        vars(self).update(zip((field.name for field in fields(self)), [*values[:-1], False], strict=True))

    def load(self) -> dict[str, Any]:
        """Import what it names, and return the arguments of an RQ worker."""
        from rq.serializers import resolve_serializer  # Not at the top, as a node checks RQ's version after unpickling.
        from rq.utils import import_attribute, import_job_class, import_queue_class

        try:
            if _uses_django():
                import_module("django").setup()
            options = _django_rq_options() if _uses_django_rq() else {}
            for module in self.preload:
                import_module(module)
            if self.job_class:
                options["job_class"] = import_job_class(self.job_class)
            if self.queue_class:
                options["queue_class"] = import_queue_class(self.queue_class)
            if self.exception_handlers:
                options["exception_handlers"] = list(map(import_attribute, self.exception_handlers))
            if self.result_ttl_s is not None:
                options["default_result_ttl"] = self.result_ttl_s
            return options | {"queues": list(self.queues), "serializer": resolve_serializer(self.serializer)}
        except Exception as error:
            raise Refused(f"The RQ application can't be loaded: {type(error).__name__}: {error}") from error

    def check_server(self, link: Link) -> None:
        """Refuse queues that are not on the cluster's Redis. Only Django's settings say where the queues are."""
        if not _uses_django_rq():
            return
        declared, probe = import_module("django.conf").settings.RQ_QUEUES, link.keys.own("probe", token_hex(8))
        link.redis.set(probe, 1, ex=60)
        for name in self.queues:
            if name not in declared:
                raise unknown("entry of RQ_QUEUES", name, declared)
            if not import_module("django_rq").get_connection(name).exists(probe):
                raise Refused(f"RQ_QUEUES[{name!r}] is on another Redis server or database. It must be the cluster's.")


def _uses_django() -> bool:
    return bool(os.environ.get("DJANGO_SETTINGS_MODULE"))


def _uses_django_rq() -> bool:
    return _uses_django() and import_module("django.apps").apps.is_installed("django_rq")


def close_databases() -> None:
    """Close Django's database connections, which must neither be shared with a fork nor go stale between jobs."""
    if _uses_django():
        import_module("django.db").connections.close_all()


def _django_rq_options() -> dict[str, Any]:
    """What `manage.py rqworker` takes from the settings."""
    return {
        "job_class": import_module("django_rq.jobs").get_job_class(),
        "queue_class": import_module("django_rq.queues").get_queue_class(),
        "exception_handlers": import_module("django_rq.workers").get_exception_handlers(),
    }
