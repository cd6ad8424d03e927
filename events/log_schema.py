"""The JSON Schema of the log's events: `python -m cohortq.events.log_schema > docs/log.schema.json`.

It is made from the types in `log.py`. pydantic could do that only from Python 3.12 on, as they are `TypedDict`s.
"""

import inspect
import json
from types import NoneType, UnionType
from typing import Any, Literal, NewType, Union, get_args, get_origin, get_type_hints, is_typeddict

from .log import Event

JsonSchema = dict[str, Any]

_STAMPS = "seq", "time", "pass", "crc"  # The types leave these optional, as an event lacks them until it is logged.
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


def log_schema() -> JsonSchema:
    """It allows fields that it doesn't list, so that a consumer's copy still takes the events of a later version."""
    definitions: dict[str, JsonSchema] = {}
    events = [_schema_of(event, definitions) for event in get_args(Event)]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "The `event` field of an entry of cohortq's log, and a line of an export",
        "type": "object",
        "required": ["type", *_STAMPS],
        "oneOf": events,
        "$defs": dict(sorted(definitions.items())),
    }


def _schema_of(kind: Any, definitions: dict[str, JsonSchema]) -> JsonSchema:
    """The schema of a type. Each `TypedDict` in it is added to `definitions`, and referred to."""
    if kind in _SCALARS:
        return {"type": _SCALARS[kind]}
    if isinstance(kind, NewType):
        return _schema_of(kind.__supertype__, definitions)
    if is_typeddict(kind):
        if kind.__name__ not in definitions:
            definitions[kind.__name__] = _object_schema(kind, definitions)
        return {"$ref": f"#/$defs/{kind.__name__}"}
    origin = get_origin(kind)
    if origin is Literal:
        return {"enum": list(get_args(kind))}
    parts = [_schema_of(part, definitions) for part in get_args(kind)]
    if origin in (Union, UnionType):
        return {"anyOf": parts}
    if origin is list:
        return {"type": "array", "items": parts[0]}
    if origin is tuple:
        return {"type": "array", "prefixItems": parts, "minItems": len(parts), "maxItems": len(parts)}
    if origin is dict:
        return {"type": "object", "additionalProperties": parts[1]}
    raise TypeError(f"{kind} has no JSON Schema yet. Add its case here.")


def _object_schema(kind: Any, definitions: dict[str, JsonSchema]) -> JsonSchema:
    fields = dict(sorted(get_type_hints(kind).items(), key=lambda field: field[0] != "type"))
    return ({"description": inspect.cleandoc(kind.__doc__)} if kind.__doc__ else {}) | {
        "type": "object",
        "properties": {name: _schema_of(field, definitions) for name, field in fields.items()},
        "required": [name for name in fields if name in kind.__required_keys__],
    }


if __name__ == "__main__":
    print(json.dumps(log_schema(), indent=1))
