"""Reading options as Slurm's programs do, by a table."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..events.errors import Refused, suggestion

SlurmOptions = dict[str, str]  # By long name. An option that was given with no value has an empty one.


class BadOption(Refused):
    """An option that is unknown, that has a wrong value, or that cohortq lacks."""


class Option(NamedTuple):
    """One row of a table. `spelling` is such as `-J --job-name=`, where `=` asks for a value and `[=]` allows one.

    Further long names are aliases.
    """

    spelling: str
    check: Callable[[str], object] | None = None  # Raises `Refused` for a wrong value.
    lacking: str | None = None  # It is refused, with this advice.
    needless: str | None = None  # It changes nothing here, and gets a notice with this reason.
    repeats: bool = False  # Its values are joined with commas. Of any other option, the last one counts.

    @property
    def names(self) -> list[str]:
        return self.spelling.rstrip("[=]").split()

    @property
    def name(self) -> str:
        return next(name[2:] for name in self.names if name.startswith("--"))


class OptionTable:
    def __init__(self, *options: Option) -> None:
        self.options = options
        self._by_name = {name: option for option in options for name in option.names}

    def read(self, words: Sequence[str], *, options_first: bool = False) -> tuple[SlurmOptions, list[str]]:
        """The options among the words, and the other words. With `options_first`, options end at the first of those."""
        given: SlurmOptions = {}
        others: list[str] = []
        unread = list(reversed(words))
        while unread and not (options_first and others):
            word = unread.pop()
            if word == "--":
                break
            if word.startswith("--"):
                name, equals, attached = word.partition("=")
                self._take(self._long(name), attached if equals else None, unread, given)
            elif word.startswith("-") and word != "-":
                option, attached = self._short(word[:2]), word[2:]
                if attached and "=" not in option.spelling:
                    unread.append(f"-{attached}")
                    attached = ""
                self._take(option, attached or None, unread, given)
            else:
                others.append(word)
        return given, others + unread[::-1]

    def notices(self, given: Iterable[str]) -> list[str]:
        """A sentence for each of these options that changes nothing here."""
        options = (self._by_name[f"--{name}"] for name in given)
        return [f"--{option.name} changes nothing here: {option.needless}." for option in options if option.needless]

    def _long(self, name: str) -> Option:
        """The option with this name, or else the only one whose name starts so."""
        if name in self._by_name:
            return self._by_name[name]
        begun = {option.name: option for known, option in self._by_name.items() if known.startswith(name)}
        if len(begun) > 1:
            raise BadOption(f"{name} is ambiguous. It may be --{', --'.join(begun)}.")
        if not begun:
            raise BadOption(f"The option {name[:80]!r} is not supported.{suggestion(name, self._by_name, 0.8)}")
        return begun.popitem()[1]

    def _short(self, name: str) -> Option:
        if name not in self._by_name:
            raise BadOption(f"The option {name!r} is not supported.")
        return self._by_name[name]

    def _take(self, option: Option, value: str | None, unread: list[str], given: SlurmOptions) -> None:
        name = option.name
        if option.lacking is not None:
            raise BadOption(f"--{name} is not supported. {option.lacking}".strip())
        if value is not None and "=" not in option.spelling:
            raise BadOption(f"--{name} takes no value.")
        if value is None and option.spelling.endswith("="):
            if not unread:
                raise BadOption(f"--{name} needs a value.")
            value = unread.pop()
        if option.check and value is not None:
            try:
                option.check(value)
            except Refused as error:
                raise BadOption(f"--{name}: {error}") from None
        earlier = given.pop(name, None)  # So that `given` is in the order in which its options were last given.
        given[name] = f"{earlier},{value}" if option.repeats and earlier else value or ""


def comma_list(written: str) -> list[str]:
    return [part for part in map(str.strip, written.split(",")) if part]
