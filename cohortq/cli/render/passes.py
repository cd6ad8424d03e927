"""A scheduling pass as `replay --changes` prints it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import orjson

from ...events.log import Event
from ...events.moments import format_time
from ...events.quota_specs import DEFAULT_FLAVOR
from ...events.values.amounts import format_amount, is_size
from ...projections.views.book_changes import BookChange


def pass_text(told: Sequence[tuple[Event, str]], changes: Sequence[BookChange]) -> str:
    """`told` has the events to show, each with its line."""
    first = told[0][0]
    sections = {
        "Facts": [f"{event['seq']:>7}  {line}" for event, line in told if "cause" not in event],
        "Decisions": [f"{event['seq']:>7}  {line}" for event, line in told if "cause" in event],
        "Changes": [f"  {line}" for line in _change_lines(changes)],
    }
    lines = [f"Pass {first['pass']}, at {format_time(first['time'])}"]
    for title, section in sections.items():
        lines += [f"  {title}:", *(f"  {line}" for line in section)] if section else []
    return "\n".join(lines) + "\n"


def _change_lines(changes: Sequence[BookChange]) -> Iterator[str]:
    for (kind, name), its_changes in groupby(changes, itemgetter("kind", "name")):
        yield f"{kind} {name}: {', '.join(map(_change_text, its_changes))}"


def _change_text(change: BookChange) -> str:
    resource, flavor = change["resource"], change["flavor"]
    what = filter(None, [change["field"], resource, None if flavor in (None, DEFAULT_FLAVOR) else f"({flavor})"])
    return f"{' '.join(what)} {_value_text(change['before'], resource)} → {_value_text(change['after'], resource)}"


def _value_text(value: object, resource: str | None) -> str:
    if resource and is_size(resource) and isinstance(value, int):
        return format_amount(resource, value)
    return "none" if value is None else value if isinstance(value, str) else orjson.dumps(value).decode()
