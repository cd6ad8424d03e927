"""Durations, as people write and read them."""

import re

from .. import limits
from ..errors import Refused

_UNITS_S = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER}) *([a-z]+) *")
_CLOCK = re.compile(r"(?:([0-9]+)-)?([0-9]+):([0-5]?[0-9]):([0-5]?[0-9])")
_LONGEST_TEXT = 64


def parse_duration(written: object) -> float:
    """Read seconds, `90m`, `1h 30m`, `1:30:00` or `2-12:00:00`, as seconds."""
    text = str(written).strip().lower()
    seconds = _seconds(text) if len(text) <= _LONGEST_TEXT else None
    if seconds is None:
        raise Refused(f"{str(written)[:80]!r} is not a duration. Write seconds, or such as 90m, 2h or 1:30:00.")
    if seconds > limits.DURATION_S:
        raise Refused(f"{written} is longer than the limit of 100 years.")
    return seconds


def _seconds(text: str) -> float | None:
    if re.fullmatch(rf"{_NUMBER}(?:e[+-]?[0-9]+)?", text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    if re.fullmatch(r"[0-9]+:[0-9]+", text):
        raise Refused(f"{text!r} could be hours or minutes. Write {text}:00 for hours, or 0:{text} for minutes.")
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS_S for _, unit in parts):
        return None
    return sum(float(number) * _UNITS_S[unit] for number, unit in parts)


def format_duration(seconds: float) -> str:
    """The two largest units: `2h 5m`, `45s`, `0.3s`."""
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, int(_UNITS_S[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip()
