"""Lists of nodes, in Slurm's notation: `gpu[01-03,07],head`."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from .. import limits
from ..errors import Refused

_NUMBERED = re.compile(r"(.*?)([0-9]{0,15})", re.DOTALL)
_ENTRY = re.compile(r"(?:[^][,\s]|\[[0-9]{1,15}(?:[-,][0-9]{1,15})*\])+")
_BRACKETS = re.compile(r"\[(.*?)\]")


def format_hostlist(names: Iterable[str]) -> str:
    """Write names briefly, and in their order."""
    split = (match.groups() for match in map(_NUMBERED.fullmatch, names) if match)
    entries = []
    for (stem, numbered), alike in groupby(split, lambda parts: (parts[0], bool(parts[1]))):
        numbers = [number for _, number in alike]
        if numbered and len(numbers) > 1:
            entries.append(f"{stem}[{_ranges(numbers)}]")
        else:
            entries += (stem + number for number in numbers)
    return ",".join(entries)


def _ranges(numbers: list[str]) -> str:
    ranges: list[list[str]] = []
    for number in numbers:
        if ranges and number == str(int(ranges[-1][-1]) + 1).zfill(len(ranges[-1][0])):
            ranges[-1][1:] = [number]
        else:
            ranges.append([number])
    return ",".join(map("-".join, ranges))


def parse_hostlist(written: str) -> list[str]:
    """The names that a list stands for, in order."""
    if _ENTRY.sub("", written).replace(",", "").strip():
        raise Refused(f"{written[:80]!r} is not a list of nodes. Write such as n1,n2 or gpu[01-04].")
    names = list(islice((name for entry in _ENTRY.findall(written) for name in _names(entry)), limits.BUNDLES + 1))
    if len(names) > limits.BUNDLES:
        raise Refused(f"{written[:80]!r} names more than the limit of {limits.BUNDLES:,} nodes.")
    return names


def _names(entry: str) -> Iterator[str]:
    if not (brackets := _BRACKETS.search(entry)):
        yield entry
        return
    for written in brackets[1].split(","):
        first, _, last = written.partition("-")
        if "-" in last or int(last or first) < int(first):
            raise Refused(f"{written} in {entry[:80]!r} is not a rising range.")
        for number in range(int(first), int(last or first) + 1):
            start = entry[: brackets.start()] + str(number).zfill(len(first))
            yield from (start + rest for rest in _names(entry[brackets.end() :]))
