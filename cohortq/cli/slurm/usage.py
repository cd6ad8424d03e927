"""What all of the programs do with their arguments."""

from collections.abc import Sequence

from ...events.errors import Refused
from ...events.version import VERSION
from ...slurm import SLURM_VERSION
from ...slurm.command_line import OptionTable, SlurmOptions
from ..render.terminal import say


def read_arguments(
    usage: str, table: OptionTable, words: Sequence[str], *, options_first: bool = False
) -> tuple[SlurmOptions, list[str]]:
    """The options and the other words. --help and --version are answered here, and exit.

    `usage` is such as `scancel [OPTION…] [JOB…]`. If it ends with the options, any other word is refused.
    """
    options, others = table.read(words, options_first=options_first)
    if "version" in options:
        say(f"slurm-cohortq {SLURM_VERSION}")
        raise SystemExit(0)
    if "help" in options:
        say(f"Usage: {usage}\n\nThis is cohortq {VERSION}. These options have Slurm's meanings:")
        say("\n".join(f"  {option.spelling}" for option in table.options if option.lacking is None))
        raise SystemExit(0)
    if others and usage.endswith("[OPTION…]"):
        raise Refused(f"Unrecognized option: {others[0][:80]}")
    return options, others
