"""The names of output files, in Slurm's notation: `logs/%x-%A_%4a.out`."""

import re
from collections.abc import Mapping
from typing import TypedDict

from ..errors import Refused
from .arrays import task_number

NO_INDEX = 4_294_967_294  # What Slurm puts for %a in a job that is no array.
_WIDEST = 10
_SYMBOL = re.compile(r"%%|%([0-9]{0,9})([A-Za-z])")


class FilePatterns(TypedDict):
    """The files to which a command's output goes too, and what a node needs in order to fill in their names."""

    output: str | None
    error: str | None  # If None, stderr goes to `output`.
    append: bool  # Otherwise each attempt empties them.
    name: str
    user: str
    in_array: bool


def refuse_a_folder(field: str, pattern: str) -> None:
    if pattern.rpartition("/")[2] in ("", ".", ".."):
        shown = pattern[:200]
        raise Refused(f"{field}: {shown} is a folder. Name a file in it, such as {shown.rstrip('/')}/%j.out.")


def fill_pattern(pattern: str, values: Mapping[str, str | int]) -> str:
    """Replace each symbol by the value of its letter. As in Slurm, a pattern with a backslash has no symbols."""
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def replacement(symbol: re.Match[str]) -> str:
        if symbol[0] == "%%":
            return "%"
        value = values.get(symbol[2], symbol[0])
        return value if isinstance(value, str) else str(value).zfill(min(int(symbol[1] or 0), _WIDEST))

    return _SYMBOL.sub(replacement, pattern)


def symbol_values(files: FilePatterns, job: str, index: int, rank: int, node: str) -> dict[str, str | int]:
    """What each letter stands for in the patterns of one rank of one task."""
    return {
        **dict.fromkeys("jJ", task_number(job, index) if files["in_array"] else int(job)),
        **dict.fromkeys("nt", rank),
        "A": int(job),
        "a": index if files["in_array"] else NO_INDEX,
        "x": files["name"],
        "u": files["user"],
        "N": node,
        "s": "batch",
    }


def has_symbol(pattern: str, letters: str) -> bool:
    return fill_pattern(pattern, dict.fromkeys(letters, "")) != fill_pattern(pattern, {})
