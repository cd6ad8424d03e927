"""Passing a job's return value from its horse to the slot, which records it without ever deserializing it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rq import Retry
from rq.job import Job
from rq.serializers import Serializer

# The attributes of a job that RQ itself sets when it runs it. Recording a success needs none of them.
_SET_BY_RUNNING = frozenset({"started_at", "_func_name", "_instance", "_args", "_kwargs", "_result"})


def is_plain_success(job: Job, as_restored: Mapping[str, object], return_value: object) -> bool:
    """Whether a job that has returned can be recorded from the slot's copy of it, with the very same effect.

    That is so unless recording would run the application's code, or save a change that the job made to its `Job`.
    """
    if type(job) is not Job or isinstance(return_value, Retry):
        return False
    if job._success_callback_name or job.webhooks or job.repeats_left:  # A repeat also saves `meta`.
        return False
    return all(name in _SET_BY_RUNNING or value is as_restored.get(name) for name, value in vars(job).items())


@dataclass(frozen=True, slots=True)
class SerializedResult:
    data: bytes


class PassThroughSerializer:
    """The application's serializer, except that it doesn't serialize a `SerializedResult` again."""

    def __init__(self, serializer: Serializer) -> None:
        self._serializer = serializer

    def dumps(self, value: Any, /) -> bytes:
        return value.data if isinstance(value, SerializedResult) else self._serializer.dumps(value)

    def loads(self, data: bytes, /) -> Any:
        return self._serializer.loads(data)
