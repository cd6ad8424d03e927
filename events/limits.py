"""The bounds on input. Whatever passes one is refused before it changes any state."""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson

MESSAGE_BYTES = 64 << 20
EVENTS_IN_MESSAGE = 10_000
MESSAGE_WEIGHT = 1_100_000  # See `weight_of`. It leaves room for a million lines of `each`.
NESTING = 64
NAME_LENGTH = 253
TEXT_LENGTH = 128 << 10  # What Linux allows one argument or environment variable.
COMMAND_BYTES = 6 << 20  # What Linux allows all arguments together, however large the stack may grow.
GANG_PROGRAM_BYTES = 32 << 20  # Each rank's order has a copy of the program, and all are in one commit.
EXTERNAL_TASKS_AT_ONCE = 10_000  # Of one array. No node's slots bound those.
ARRAY_TASKS = 10_000_000
BUNDLES = 10_000
KINDS_OF_BUNDLE = 256
RESOURCES_IN_BUNDLE = 64
GPUS_IN_BUNDLE = 1024
DEPENDENCIES = 10_000
CONSTRAINTS = 256
COHORT_DEPTH = 64
WINDOWS_OF_NODE = 64
REASON_LENGTH = 1000  # A longer reason is cut, not refused.
AMOUNT = 1 << 62
SMALLEST_MEMORY_BYTES = 1 << 20  # No process runs in less, so a smaller request has lost its unit.
DURATION_S = 100 * 365 * 86_400


_CONTAINERS = dict, list


def weight_of(events: Sequence[object]) -> int:
    """What it costs the scheduler to take these events in, judged by their form alone. They needn't be valid.

    docs/guarantees.md states the weights. Counting stops once the limit of a message is passed.
    """
    level: list[Any] = [event for event in events if isinstance(event, _CONTAINERS)]
    weight = 50 * len(events)
    for event in level:
        if type(event) is dict and not _WEIGHTY_FIELDS.isdisjoint(event):
            weight += _extra_weight(event)
    for _ in range(NESTING + 1):
        weight += sum([10 + 4 * len(each) if type(each) is dict else 10 + len(each) for each in level])
        if weight > MESSAGE_WEIGHT or not (level := _containers_in(level)):
            break
    return weight


def _containers_in(level: list[Any]) -> list[Any]:
    return [
        inner
        for outer in level
        for inner in (outer.values() if isinstance(outer, dict) else outer)
        if isinstance(inner, _CONTAINERS)
    ]


_WEIGHTY_FIELDS = frozenset(
    {"replicas", "array", "indexes", "manifests", "queues", "tolerations", "taints", "selector"}
)


def _extra_weight(event: dict[str, Any]) -> int:
    """The weight of the fields that stand for more than their size shows."""

    def size(name: str) -> int:
        return len(value) if isinstance(value := event.get(name), _CONTAINERS) else 0

    weight = (
        4 * size("indexes") + 200 * (size("manifests") + size("queues")) + 8 * (size("tolerations") + size("taints"))
    )
    if isinstance(selector := event.get("selector"), dict):
        weight += 100 * sum(len(values) for values in selector.values() if isinstance(values, list))
    if isinstance(array := event.get("array"), str):
        weight += 20 * array.count(",")
    if isinstance(replicas := event.get("replicas"), int | float | str):
        count = max(0, min(replicas, BUNDLES)) if isinstance(replicas, int) else BUNDLES
        weight += count * (4 + size("resources"))
    return weight


def into_messages(events: Sequence[object], most_events: int = EVENTS_IN_MESSAGE) -> Iterator[slice]:
    """Cut events into runs that each fit a message. An event that is too heavy by itself is a run of its own."""
    start = 0
    while start < len(events):
        count = min(most_events, len(events) - start)
        while count > 1 and weight_of(events[start : start + count]) > MESSAGE_WEIGHT:
            count //= 2
        yield slice(start, start + count)
        start += count


def is_too_deep(event: object) -> bool:
    """Whether lists and objects nest so deep that code which recurses could run out of stack."""
    try:
        written = orjson.dumps(event)
        if written.count(b"[") + written.count(b"{") <= NESTING:  # Far quicker than the walk below.
            return False
    except orjson.JSONEncodeError:
        pass
    level: list[Any] = [[event]]
    for _ in range(NESTING + 1):
        level = _containers_in(level)
    return bool(level)
