"""Slurm's notation for counts, times and sizes, which differs from cohortq's own."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, time, timedelta
from itertools import groupby
from math import ceil

from ..events.errors import Refused

MEBIBYTE = 1 << 20

_LIMIT = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_FROM_NOW = re.compile(r"now(?:([+-][0-9]{1,9}) *([a-z]*))?")
_UNITS_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_CLOCKS = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p")
_DAYS = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")


def one_of(*choices: str) -> Callable[[str], None]:
    """A check for an option of which cohortq has only some values."""

    def check(written: str) -> None:
        if written.lower() not in choices:
            raise Refused(f"{written[:80]!r} is not supported. Write {' or '.join(choices)}.")

    return check


def parse_count(written: str, least: int = 1) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,9}", written) or int(written) < least:
        raise Refused(f"{written[:80]!r} is not a whole number of {least} or more.")
    return int(written)


def parse_integer(written: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", written):
        raise Refused(f"{written[:80]!r} is not a whole number.")
    return int(written)


def parse_time_limit(written: str) -> int | None:
    """Read a time limit as seconds, rounded up to whole minutes. None is no limit."""
    if written.lower() in ("infinite", "unlimited", "-1"):
        return None
    if not (match := _LIMIT.fullmatch(written)):
        raise Refused(
            f"{written[:80]!r} is not a time as Slurm writes it: MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS, "
            "DAYS-HOURS, DAYS-HOURS:MINUTES or DAYS-HOURS:MINUTES:SECONDS."
        )
    counts = list(map(int, match[2].split(":")))
    units_s = (3600, 60, 1) if match[1] or len(counts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86_400 + sum(count * unit for count, unit in zip(counts, units_s, strict=False))
    return ceil(seconds / 60) * 60 or None


def format_clock(seconds: float, *, brief: bool = False) -> str:
    """Write `1-02:03:04` or `00:03:04`. The latter is `3:04` if `brief`."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days or not brief:
        return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def parse_mebibytes(written: str) -> int:
    """Read a size. Its unit is a power of 1,024, and a number alone is mebibytes."""
    if not (match := re.fullmatch(r"([0-9]{1,15})(?:([kmgt])(?:i?b)?)?", written.lower())):
        raise Refused(f"{written[:80]!r} is not a size as Slurm writes it: a whole number, and K, M, G or T.")
    return ceil((int(match[1]) << 10 * "kmgt".index(match[2] or "m")) / 1024)


def format_size(size_bytes: int, unit: str | None = None) -> str:
    """Write a size in this unit, or else in the largest one of which it is a whole number."""
    scales = {name: 1 << 10 * power for power, name in enumerate("KMGTP", 1)}
    unit = unit or max((name for name in scales if size_bytes % scales[name] == 0), key=scales.__getitem__, default="K")
    return f"{size_bytes / scales[unit]:.2f}".removesuffix(".00") + unit if size_bytes else "0"


def parse_moment(written: str, now: float, *, ahead: bool = False) -> float:
    """Read `now+1hour`, `16:00`, `noon`, `tomorrow`, `2030-01-31T16:00` or `01/31/30` as seconds since the epoch.

    A time of day is today's. With `ahead`, it is tomorrow's if today's has passed.
    """
    text, present = written.strip().lower(), datetime.fromtimestamp(now)
    if match := _FROM_NOW.fullmatch(text):
        for unit, unit_s in _UNITS_S.items():
            if unit.startswith(match[2] or ""):
                return now + int(match[1] or 0) * unit_s
    if text in ("today", "tomorrow"):
        return (datetime.combine(present, time()) + timedelta(days=text == "tomorrow")).timestamp()
    if clock := _parsed(f"{_NAMED_HOURS[text]}:00" if text in _NAMED_HOURS else text.replace(" ", ""), _CLOCKS):
        today = datetime.combine(present, clock.time())
        return (today + timedelta(days=ahead and today < present)).timestamp()
    forms = [day + clock for day in _DAYS for clock in ("", "t%H:%M", "t%H:%M:%S", "-%H:%M", "-%H:%M:%S")]
    with_year = re.sub(r"^([0-9]{2}([/.]?)[0-9]{2})(?=$|-[0-9]+:)", rf"\1\g<2>{present:%y}", text)
    if moment := _parsed(with_year, forms):
        return moment.timestamp()
    raise Refused(f"{written[:80]!r} is not a time. Write such as now+1hour, 16:00, tomorrow or 2030-01-31T16:00.")


def _parsed(text: str, forms: Iterable[str]) -> datetime | None:
    for form in forms:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    return None


def format_moment(seconds: float) -> str:
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    return datetime.fromtimestamp(seconds).strftime(form if "%" in form else "%Y-%m-%dT%H:%M:%S")


def format_counts(counts: Iterable[int]) -> str:
    """Write a count for each node, as in `4(x2),3`."""
    runs = ((count, len(list(alike))) for count, alike in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
