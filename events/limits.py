"""The bounds on input. Whatever passes one is refused before it changes any state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import orjson

MESSAGE_BYTES = 64 << 20
INBOX_BYTES = 256 << 20  # Of one user's inbox on a shared cluster. While it holds more, Redis lets nothing be added.
EVENTS_IN_MESSAGE = 10_000
MESSAGE_WEIGHT = 1_100_000  # See `weight_of`. It leaves room for a million lines of `each`.
NESTING = 64
NAME_LENGTH = 253
TEXT_LENGTH = 128 << 10  # What Linux allows one argument or environment variable.
COMMAND_BYTES = 6 << 20  # What Linux allows all arguments together, however large the stack may grow.
SCRIPT_BYTES = 4 << 20  # Of a stored script, as in Slurm.
GANG_PROGRAM_BYTES = 32 << 20  # Each rank's order has a copy of the program, and all are in one commit.
EXTERNAL_TASKS_AT_ONCE = 10_000  # Of one array. No node's slots bound those.
ARRAY_TASKS = 10_000_000
CALLS_AT_ONCE_IN_ACTOR = 100_000
BUNDLES = 10_000
KINDS_OF_BUNDLE = 256
RESOURCES_IN_BUNDLE = 64
GPUS_IN_BUNDLE = 1024
DEPENDENCIES = 10_000
ARRAYS_IN_AFTER_EACH = 16
NAMESAKES_OF_SINGLETON = 1000  # It depends on each of them.
NESTED_CALLS = 64  # How deep.
ACTORS_AWAITED = 1000  # By one task at once. An actor counts once for each client that waits for it.
CONSTRAINTS = 256
LABELS_OF_WORKLOAD = 32
GROUPS_OF_USER = 1024
LISTED_USERS = 10_000  # In `admins`, or in a queue's `users`.
COHORT_DEPTH = 64
WINDOWS_OF_NODE = 64
REASON_LENGTH = 1000  # A longer reason is cut, not refused.
AMOUNT = 1 << 62
SMALLEST_MEMORY_BYTES = 1 << 20  # No process runs in less, so a smaller request has lost its unit.
DURATION_S = 100 * 365 * 86_400

# For each user of a shared cluster.
WORKLOADS_OF_USER = 100_000  # Unfinished ones.
BYTES_OF_USER = 256 << 20  # The `size_bytes` of those. As much again is kept of those that have ended.
SHAPES_OF_USER = 10_000
REJECTIONS_OF_USER = 1000  # That are logged in one period. The others are only answered.
REJECTION_PERIOD_S = 600


_CONTAINERS = dict, list


def weight_of(events: Sequence[object]) -> int:
    """What it costs the scheduler to take these events in, judged by their form alone. They needn't be valid.

    docs/guarantees.md states the weights. Counting stops once the limit of a message is passed.
    """
    weight = 50 * len(events)
    for event in events:
        if isinstance(event, dict):
            for name in event:
                if name in _EXTRA_WEIGHTS:
                    weight += _EXTRA_WEIGHTS[name](event[name], event)
    unweighed: list[Iterable[Any]] = [events]
    for values in unweighed:  # It grows meanwhile.
        for value in values:
            if type(value) is dict:
                weight += 10 + 4 * len(value)
                unweighed.append(value.values())
            elif type(value) is list:
                weight += 10 + len(value)
                unweighed.append(value)
        if weight > MESSAGE_WEIGHT:
            break
    return weight


def _size(value: object) -> int:
    return len(value) if isinstance(value, _CONTAINERS) else 0


def _weight_of_replicas(replicas: object, event: dict[str, object]) -> int:
    """A number that is written as text or as a float counts as the most that it could be."""
    count = replicas if isinstance(replicas, int) else BUNDLES * isinstance(replicas, str | float)
    names = resources if isinstance(resources := event.get("resources"), dict) else ()
    return max(0, min(count, BUNDLES)) * (4 + sum(1 + len(name) // 8 for name in names))


# For each field that stands for more than its size shows, what it adds, given its value and its event.
_EXTRA_WEIGHTS: dict[str, Callable[[object, dict[str, object]], int]] = {
    "indexes": lambda indexes, _: 4 * _size(indexes),
    **dict.fromkeys(("after", "after_any", "after_failure", "after_start"), lambda jobs, _: 4 * _size(jobs)),
    "after_each": lambda arrays, _: 1000 * (_size(arrays) or bool(arrays)),
    "after_by_index": lambda jobs, _: 20 * sum(_size(each) or 1 for each in jobs.values()) if type(jobs) is dict else 0,
    "singleton": lambda singleton, _: 5000 * bool(singleton),
    "tolerations": lambda tolerations, _: 8 * _size(tolerations),
    "taints": lambda taints, _: 8 * _size(taints),
    "array": lambda array, _: 20 * array.count(",") if isinstance(array, str) else 0,
    "selector": lambda selector, _: 100 * sum(map(_size, selector.values())) if isinstance(selector, dict) else 0,
    "manifests": lambda manifests, _: 200 * _size(manifests),
    "queues": lambda queues, _: 200 * _size(queues),
    "replicas": _weight_of_replicas,
}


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
        values = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for each in values for inner in each if isinstance(inner, _CONTAINERS)]
    return bool(level)
