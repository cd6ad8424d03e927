"""What `Client.options` takes, and the fields of a submission that follow."""

import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, TypedDict

import orjson

from ..events.errors import Refused, suggestion
from ..events.moments import parse_time_ahead
from .callbacks import ClientFuture
from .groups import Group

Resources = Mapping[str, int | float | str]

_AFFINITY = ("node", "soft", "spill_on_busy", "spill_on_failure", "fail_on_busy")
_RESOURCE_NAMES = {"cpu": "cpu", "core": "cpu", "gpu": "gpu", "mem": "memory", "memory": "memory"}


class Options(TypedDict, total=False):
    name: str | None
    labels: Mapping[str, str] | None
    detached: bool
    queue: str | None
    priority: int | str
    resources: Resources | None
    time: float | str | timedelta | None
    max_workers: int | None
    max_concurrency: int | None
    retries: int
    restarts: int
    lost_after: float | str | timedelta | None
    after: str | Future[Any] | Sequence[str | Future[Any]] | None
    after_any: str | Sequence[str] | None
    after_failure: str | Sequence[str] | None
    after_start: str | Sequence[str] | None
    begin: float | str | datetime | timedelta | None
    selector: Mapping[str, str | Sequence[str]] | None
    tolerations: Sequence[str | Mapping[str, str]] | None
    node: str | None
    soft: bool
    spill_on_busy: bool
    spill_on_failure: bool
    fail_on_busy: bool
    group: Group | str | None
    bundle: int | None


def futures_in_after(options: Mapping[str, Any]) -> list[ClientFuture[Any]]:
    return [each for each in _listed(options.get("after")) if isinstance(each, ClientFuture)]


def _listed(after: object) -> Sequence[object]:
    return after if isinstance(after, list | tuple) else [after]


def submission_fields(options: Mapping[str, Any], **more: Any) -> bytes:
    """Check options, and return the submission's fields as JSON. Calls with equal fields can share a workload."""
    for name in options.keys() - Options.__annotations__.keys():
        raise Refused(f"There is no option {name!r}.{_advice(name, options[name])}")
    fields = {name: value for name, value in options.items() if value is not None} | more
    fields.pop("max_workers", None)  # The client sees to that itself.
    if affinity := {name: value for name in _AFFINITY if (value := fields.pop(name, False)) is not False}:
        if "node" not in affinity:
            raise Refused(f"{next(iter(affinity))} is about a preferred node. Name one with node=.")
        fields["affinity"] = affinity
    if "bundle" in fields and "group" not in fields:
        raise Refused("bundle is a part of a group. Name one with group=.")
    if fields.get("detached") and "name" not in fields:
        raise Refused("Detached work needs a name, by which it can be found and ended. Give one with name=.")
    if futures_in_after(fields):  # A submission names those once it knows their ids.
        fields["after"] = [each for each in _listed(fields["after"]) if not isinstance(each, ClientFuture)]
    if "begin" in fields:
        fields["begin"] = _begin_at(fields["begin"])
    try:
        written = orjson.dumps(fields, default=_plain)
    except orjson.JSONEncodeError as error:
        raise Refused(f"The options must be numbers, text, lists and dicts: {error}.") from None
    if fields:
        _validate(written)
    if "queue" not in fields and "group" not in fields and (queue := os.environ.get("COHORTQ_QUEUE")):
        return submission_fields({**options, "queue": queue}, **more)
    return written


def _advice(name: str, value: object) -> str:
    """What to write in the place of an unknown option."""
    if resource := _RESOURCE_NAMES.get(name.removeprefix("num_").removesuffix("s")):
        return f" Write resources={{{resource!r}: {value!r}}}."
    return suggestion(name, Options.__annotations__, cutoff=0.6)


def _begin_at(written: object) -> object:
    """A time to begin as seconds since the epoch. It is read here, as the scheduler may be in another time zone."""
    if isinstance(written, datetime):
        return written.timestamp()
    if isinstance(written, timedelta):
        return time.time() + written.total_seconds()
    return parse_time_ahead(written, time.time()) if isinstance(written, str) else written


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    raise TypeError


@lru_cache(256)
def _validate(written: bytes) -> None:
    """Check the fields as the scheduler will, so that a mistake is raised on the line that makes it."""
    from pydantic import ValidationError

    from ..events.requests import Submit
    from ..events.values.fields import first_problem

    try:
        Submit.model_validate(orjson.loads(written))
    except ValidationError as error:
        raise first_problem(error, Submit.model_fields) from None
