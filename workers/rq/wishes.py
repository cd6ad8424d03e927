"""What an RQ job asks of cohortq, in `meta={"cohortq": {…}}`."""

import io
import pickle
from typing import Any

import orjson

from ...events.amounts import resource_name
from ...events.errors import Refused, suggestion

FIELDS = ("queue", "priority", "resources", "selector", "tolerations", "affinity", "time", "restarts")

_PICKLE = pickle.PROTO


def wishes_in(meta: bytes | None, serializer: Any) -> dict[str, Any]:
    wishes = _read(meta, serializer)
    if not isinstance(wishes, dict) or not isinstance(wishes.get("resources", {}), dict):
        raise Refused("""meta["cohortq"] must be a dict, such as {"resources": {"gpu": 1}}.""")
    if unknown := [str(field) for field in wishes if field not in FIELDS]:
        hint = suggestion(unknown[0], FIELDS) or f" It takes {', '.join(FIELDS)}."
        raise Refused(f"""meta["cohortq"] has no field {unknown[0][:80]!r}.{hint}""")
    try:
        wishes = orjson.loads(orjson.dumps(wishes))
    except orjson.JSONEncodeError:
        raise Refused("""meta["cohortq"] must hold only text, numbers, lists and dicts.""") from None
    if "resources" in wishes:
        wishes["resources"] = {resource_name(name): amount for name, amount in wishes["resources"].items()}
    return dict(wishes)


def _read(meta: bytes | None, serializer: Any) -> Any:
    """A `meta` that can't be read asks for nothing. RQ runs such a job too."""
    try:
        if not meta or (meta.startswith(_PICKLE) and b"cohortq" not in meta):
            return {}
        read = _PlainUnpickler(io.BytesIO(meta)).load() if meta.startswith(_PICKLE) else serializer.loads(meta)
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
