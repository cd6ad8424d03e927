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
_NO_UNIT = re.compile(rf"{_NUMBER}(?:e[+-]?[0-9]+)?")
_CLOCK = re.compile(r"([0-9]+):([0-5]?[0-9]):([0-5]?[0-9])")
_DAYS_AND_CLOCK = re.compile(r"([0-9]+)-([0-9]+)(?::([0-5]?[0-9])(?::([0-5]?[0-9]))?)?")
_LONGEST_TEXT = 64


def parse_duration(written: object) -> float:
    """Read `90m`, `1h 30m`, `1:30:00`, or Slurm's `2-12`, `2-12:30` and `2-12:30:00`, as seconds.

    A number alone is seconds. Where a person may have meant another unit, use `parse_duration_with_unit`.
    """
    text = str(written).strip().lower()
    seconds = _seconds(text) if len(text) <= _LONGEST_TEXT else None
    if seconds is None:
        raise Refused(f"{str(written)[:80]!r} is not a duration. Write such as 45s, 90m, 2h, 1:30:00 or 1-12:00.")
    if seconds > limits.DURATION_S:
        raise Refused(f"{written} is longer than the limit of 100 years.")
    return seconds


def parse_duration_with_unit(written: object) -> float:
    """Read a duration as `parse_duration` does, but refuse a number alone, other than 0."""
    text = str(written).strip().lower()
    if _NO_UNIT.fullmatch(text) and (number := float(text)):
        raise Refused(
            f"{text[:80]} has no unit. Write {number:.15g}m for minutes, {number:.15g}s for seconds, "
            f"{number:.15g}h for hours or {number:.15g}d for days."
        )
    return parse_duration(written)


def split_sign(written: str) -> tuple[int, str]:
    """Split a change such as `+2h` or `-30m` into 1 or -1, and its duration. With no sign, the first is 0."""
    text = written.strip()
    return (1 if text[0] == "+" else -1, text[1:]) if text.startswith(("+", "-")) else (0, text)


def _seconds(text: str) -> float | None:
    if _NO_UNIT.fullmatch(text):
        return float(text)
    if clock := _CLOCK.fullmatch(text) or _DAYS_AND_CLOCK.fullmatch(text):
        counts = reversed(clock.groups("0"))
        return float(sum(int(count) * _UNITS_S[unit] for count, unit in zip(counts, "smhd", strict=False)))
    if re.fullmatch(r"[0-9]+:[0-9]+", text):
        raise Refused(f"{text!r} could be hours or minutes. Write {text}:00 for hours, or 0:{text} for minutes.")
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS_S for _, unit in parts):
        return None
    return sum(float(number) * _UNITS_S[unit] for number, unit in parts)


def format_duration(seconds: float, *, exact: bool = False) -> str:
    """Write a duration in its two largest units: `2h 5m`, `45s`, `0.3s`. A limit is written `exact`, in all units."""
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, int(_UNITS_S[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(filter(None, parts if exact else parts[:2]))
