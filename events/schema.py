"""The JSON Schema of what producers publish: `python -m cohortq.events.schema > docs/events.schema.json`."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from .requests import REQUESTS


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema() -> dict[str, Any]:
    models = list(REQUESTS.values())
    references, definitions = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_Untitled
    )
    event = {"type": "object", "required": ["type"], "oneOf": list(references.values())}
    return {
        "$schema": _Untitled.schema_dialect,
        "title": "The `event` field of an entry of cohortq's inbox",
        "oneOf": [{"$ref": "#/$defs/Event"}, {"type": "array", "items": {"$ref": "#/$defs/Event"}}],
        "$defs": {"Event": event} | definitions["$defs"],
    }


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
