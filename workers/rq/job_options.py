"""What an RQ job asks of cohortq, in `meta={"cohortq": {…}}`."""

import io
import pickle
from typing import Any

import orjson

from ...events.errors import Refused, suggestion
from ...events.values.amounts import resource_name

FIELDS = (
    "queue",
    "priority",
    "resources",
    "selector",
    "tolerations",
    "affinity",
    "time",
    "restarts",
    "lost_after",
    "labels",
)

_PICKLE_PREFIX = pickle.PROTO


def job_options_in(meta: bytes | None, serializer: Any) -> dict[str, Any]:
    """Return the submission's fields that a job's serialized `meta` sets. Raise `Refused` if they are malformed."""
    job_options = _read(meta, serializer)
    if not isinstance(job_options, dict) or not isinstance(job_options.get("resources", {}), dict):
        raise Refused("""meta["cohortq"] must be a dict, such as {"resources": {"gpu": 1}}.""")
    if unknown := [str(field) for field in job_options if field not in FIELDS]:
        hint = suggestion(unknown[0], FIELDS) or f" It takes {', '.join(FIELDS)}."
        raise Refused(f"""meta["cohortq"] has no field {unknown[0][:80]!r}.{hint}""")
    try:
        job_options = orjson.loads(orjson.dumps(job_options))
    except orjson.JSONEncodeError:
        raise Refused("""meta["cohortq"] must hold only text, numbers, lists and dicts.""") from None
    if "resources" in job_options:
        job_options["resources"] = {resource_name(name): amount for name, amount in job_options["resources"].items()}
    return dict(job_options)


def _read(meta: bytes | None, serializer: Any) -> Any:
    """Return `meta["cohortq"]`, or no options if `meta` can't be read, as RQ runs such a job too."""
    try:
        if not meta or (meta.startswith(_PICKLE_PREFIX) and b"cohortq" not in meta):
            return {}
        read = _PlainUnpickler(io.BytesIO(meta)).load() if meta.startswith(_PICKLE_PREFIX) else serializer.loads(meta)
        return read.get("cohortq", {})
    except Exception:
        return {}


class _PlainUnpickler(pickle.Unpickler):
    """Reads plain values. It imports and calls nothing, as only a job's own process may run its code."""

    def find_class(self, module: str, name: str) -> type:
        return _Opaque


class _Opaque:
    """Stands for an object of any class, and takes whatever a pickle does to build one."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__
