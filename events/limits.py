"""The bounds on input. Whatever passes one is refused before it changes any state."""

from contextlib import suppress

import orjson

MESSAGE_BYTES = 64 << 20
EVENTS_IN_MESSAGE = 100_000
NESTING = 64
NAME_LENGTH = 253
TEXT_LENGTH = 128 << 10  # What Linux allows one argument or environment variable.
ARRAY_TASKS = 10_000_000
BUNDLES = 10_000
RESOURCES_IN_BUNDLE = 64
GPUS_IN_BUNDLE = 1024
DEPENDENCIES = 10_000
CONSTRAINTS = 256
COHORT_DEPTH = 64
AMOUNT = 1 << 62
SMALLEST_MEMORY_BYTES = 1 << 20  # No process runs in less, so a smaller request has lost its unit.
DURATION_S = 100 * 365 * 86_400


_CONTAINERS = dict, list


def is_too_deep(event: object) -> bool:
    """Whether lists and objects nest so deep that code which recurses could run out of stack."""
    with suppress(orjson.JSONEncodeError):
        written = orjson.dumps(event)
        if written.count(b"[") + written.count(b"{") <= NESTING:  # Far quicker than the walk below.
            return False
    level: list[dict[object, object] | list[object]] = [[event]]
    for _ in range(NESTING + 1):
        values = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        if not (level := [inner for each in values for inner in each if isinstance(inner, _CONTAINERS)]):
            return False
    return True
