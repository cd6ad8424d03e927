"""`scontrol`: reading its command. Lists of nodes are answered here, with no cluster and so with few imports."""

import os
import signal

from ...events.errors import Refused
from ...events.values.hostlists import format_hostlist, parse_hostlist
from ...slurm.command_line import Option, OptionTable
from ..render.terminal import say
from .usage import read_arguments

_OPTIONS = OptionTable(
    Option("-h --help --usage"),
    Option("-V --version"),
    Option("-M --clusters="),
    Option("-o --oneliner"),
    Option("-d --details"),
    Option("-a --all"),
    Option("-Q --quiet"),
    Option("--json --yaml", lacking="Use `cohortq show --json`."),
)
_COMMANDS = ("show", "update", "hold", "uhold", "release", "requeue", "requeuehold", "ping")
_SHOWN = ("jobs", "jobid", "nodes", "nodename", "partitions", "partitionname", "config", "hostnames", "hostlist")


def scontrol(words: list[str]) -> int:
    options, others = read_arguments(f"scontrol [OPTION…] {'|'.join(_COMMANDS)} …", _OPTIONS, words)
    command, *arguments = others or [""]
    command = _keyword(command, _COMMANDS)
    if command == "show":
        subject, _, attached = (arguments or [""])[0].partition("=")
        subject, arguments = _keyword(subject, (*_SHOWN, "hostlistsorted")), [attached or ",".join(arguments[1:])]
        if subject.startswith("host"):
            _show_hosts(subject, arguments[0])
            return 0
        from .control_show import show_subject

        show_subject(subject, arguments[0], options)
        return 0
    if command.startswith("requeue"):  # A job that requeues itself is stopped at once, and must still see us succeed.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from .control_change import change

    change(command, arguments, options)
    return 0


def _keyword(written: str, known: tuple[str, ...]) -> str:
    """The first keyword that starts so."""
    if begun := [keyword for keyword in known if len(written) > 1 and keyword.startswith(written.lower())]:
        return begun[0]
    raise Refused(f"{written[:80]!r} is not supported. Write one of {', '.join(known)}.")


def _show_hosts(subject: str, written: str) -> None:
    if not (names := parse_hostlist(written or os.environ.get("SLURM_JOB_NODELIST", ""))):
        raise Refused("host list is empty")
    if subject == "hostlistsorted":
        names = sorted(set(names), key=lambda name: (name.rstrip("0123456789"), len(name), name))
    say("\n".join(names) if subject == "hostnames" else format_hostlist(names))
