"""Reading the `#SBATCH` lines of a script."""

import re
from typing import NamedTuple

from .command_line import BadOption, SlurmOptions
from .job_options import SBATCH_OPTIONS

_MARK = "#SBATCH"
_LOOKS_LIKE_ONE = re.compile(r"\s*#!?SBATCH\s*-", re.IGNORECASE)
_OF_OTHER_SCHEDULERS = ("#PBS", "#BSUB")
# A word has quoted parts and bare ones, as in a shell. A bare `#` starts a comment.
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\\S|[^\s"'#\\])+""")
_QUOTING = re.compile(r""""([^"]*)"|'([^']*)'|\\(.)""")
_TYPOGRAPHIC_QUOTE = re.compile("(?:^|=)[\u2018-\u201f]")


class Directives(NamedTuple):
    options: SlurmOptions
    notices: list[str]  # About lines that look like directives, and don't count.
    foreign: str | None  # The first line with a directive of PBS or LSF. Slurm would read it, and we don't.


def read_directives(script: str, source: str) -> Directives:
    """Read the directives that come before the script's first command, as Slurm does. `source` names it in errors."""
    options: SlurmOptions = {}
    unread: list[int] = []
    foreign, in_header = None, True
    for number, line in enumerate(script.split("\n"), 1):
        in_header = in_header and line.strip(" \t\r")[:1] in ("", "#")
        if in_header and line.startswith(_MARK):
            try:
                given = _options_in(line.removeprefix(_MARK).removesuffix("\r"))
            except BadOption as error:
                raise BadOption(f"{source}, line {number}: {error}") from None
            options = {name: value for name, value in options.items() if name not in given} | given
        elif _LOOKS_LIKE_ONE.match(line):
            unread.append(number)
        elif in_header and line.startswith(_OF_OTHER_SCHEDULERS):
            foreign = foreign or f"{source}, line {number}: {line.split()[0]}"
    return Directives(options, [_unread_notice(source, unread)] if unread else [], foreign)


def _options_in(line: str) -> SlurmOptions:
    words, rest = [], line.lstrip(" \t")
    while rest and not rest.startswith("#"):
        if not (word := _WORD.match(rest)):
            problem = "has a quote that isn't closed" if rest[0] in "\"'" else f"starts with {rest[0]!a}"
            raise BadOption(f"{rest[:80]!r} can't be read, as it {problem}.")
        if _TYPOGRAPHIC_QUOTE.search(word[0]):
            raise BadOption(f"{word[0][:80]!r} has a typographic quote. Write a plain one.")
        words.append(_QUOTING.sub(lambda quoted: "".join(filter(None, quoted.groups())), word[0]))
        rest = rest[word.end() :].lstrip(" \t")
    options, others = SBATCH_OPTIONS.read(words)
    if others and others[0].lower() in ("hetjob", "packjob"):
        raise BadOption(f"{others[0]} is not supported. Submit each part as a job of its own.")
    if others:
        raise BadOption(f"{others[0][:80]!a} is not an option. Start one with -, and quote a value that has spaces.")
    if "wrap" in options:
        raise BadOption("--wrap belongs on the command line.")
    return options


def _unread_notice(source: str, numbers: list[int]) -> str:
    lines = f"line {numbers[0]}" + (f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else "")
    return (
        f"{source}, {lines}: not read, as in Slurm. A directive starts its line with exactly {_MARK}, "
        "and comes before the first command."
    )
