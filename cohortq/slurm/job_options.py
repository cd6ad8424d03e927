"""The options that describe a job: one table for `#SBATCH` lines, `sbatch` and `srun`."""

import re
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ..events.errors import Refused
from ..events.signals import TO_SRUN, parse_signal
from ..events.values.arrays import NUMBERED_INDEXES, parse_array
from ..events.values.hostlists import parse_hostlist
from .command_line import Option, OptionTable, SlurmOptions, comma_list
from .notation import one_of, parse_count, parse_integer, parse_mebibytes, parse_moment, parse_time_limit

_FIELD_OF_DEPENDENCY = {
    "afterok": "after",
    "afterany": "after_any",
    "afternotok": "after_failure",
    "after": "after_start",
    "aftercorr": "after_each",
}


class Gres(NamedTuple):
    """A generic resource, as in `gpu:a100:2`."""

    name: str
    model: str | None
    amount: int


def parse_gres(written: str) -> list[Gres]:
    found = []
    for entry in [] if written.lower() == "none" else comma_list(written):
        match = re.fullmatch(r"(?:gres[:/])?([\w.-]+)(?::([\w.-]+?))??(?::([0-9]{1,9})([kmgt]?))?", entry.lower())
        if not match:
            raise Refused(f"{entry[:80]!r} is not a resource. Write such as gpu:2 or gpu:a100:2.")
        scale = 1 << 10 * ("kmgt".index(match[4]) + 1) if match[4] else 1
        found.append(Gres(match[1], match[2], int(match[3] or 1) * scale))
    return found


def parse_gpus(written: str) -> Gres:
    """Read `2` or `a100:2`."""
    model, _, count = written.rpartition(":")
    return Gres("gpu", model or None, parse_count(count, least=0))


def parse_node_count(written: str) -> int:
    """Read `2`, or a range such as `2-4`, of which a job gets the least."""
    return min(map(parse_count, written.split("-", 1)))


def parse_dependency(written: str) -> dict[str, list[str] | bool]:
    """Read `afterok:1:2,singleton` as the fields of a submission."""
    jobs_by_field: dict[str, list[str]] = {}
    parts = comma_list(written)
    for part in parts:
        if "?" in part or "+" in part:
            raise Refused(f"{part[:80]!r} is not supported: a job waits for all that it names, and with no delay.")
        kind, *jobs = part.split(":") if not part[0].isdecimal() else ("afterany", part)
        if part == "singleton":
            continue
        if kind not in _FIELD_OF_DEPENDENCY:
            raise Refused(f"{kind[:80]!r} is not supported. Write {', '.join(_FIELD_OF_DEPENDENCY)} or singleton.")
        if not jobs or not all(re.fullmatch(r"[0-9]+(_([0-9]+|\*))?", job) for job in jobs):
            raise Refused(f"{part[:80]!r} must name jobs by their ids, as in {kind}:12:13.")
        jobs_by_field.setdefault(_FIELD_OF_DEPENDENCY[kind], []).extend(job.removesuffix("_*") for job in jobs)
    return {**jobs_by_field, "singleton": True} if "singleton" in parts else {**jobs_by_field}


def parse_warning(written: str) -> tuple[str, str, int]:
    """Read `B:USR1@60` as who gets the signal, in cohortq's spelling, its name, and the seconds before the limit."""
    if not (match := re.fullmatch(r"(B:)?(\w+)(?:@([0-9]{1,5}))?", written, re.IGNORECASE)):
        raise Refused(f"{written[:80]!r} is not supported. Write such as USR1@60, or B:USR1@60 for the script itself.")
    return "" if match[1] else TO_SRUN, parse_signal(match[2])["name"], int(match[3] or 60)


def _check_array(written: str) -> None:
    spans, _ = parse_array(written.strip("[]"))
    if range(*spans[-1])[-1] >= NUMBERED_INDEXES:
        raise Refused(f"The highest index may be {NUMBERED_INDEXES - 1:,}.")


def _check_distribution(written: str) -> None:
    one_of("block", "*")(re.split("[:,]", written)[0])  # What follows is about sockets and cores.


_UNBOUND = "tasks aren't bound to cores, sockets or devices"
_NO_MAIL = "cohortq sends no mail"
_NO_TOPOLOGY = "cohortq knows no network topology"

_SHARED = (
    Option("-h --help --usage"),
    Option("-V --version"),
    Option("-Q --quiet"),
    # What it is called, and where and when it runs.
    Option("-J --job-name="),
    Option("-p --partition="),
    Option("-M --clusters="),
    Option("-A --account="),
    Option("--comment="),
    Option("--wckey="),
    Option("--priority=", parse_integer),
    Option("--nice[=]", parse_integer),
    Option("-t --time=", parse_time_limit),
    Option("--signal=", parse_warning),
    Option("-d --dependency=", parse_dependency),
    Option("-b --begin=", lambda written: parse_moment(written, time.time())),
    Option("-H --hold"),
    Option("-w --nodelist=", parse_hostlist),
    Option("-x --exclude=", parse_hostlist),
    Option("-C --constraint="),
    Option("--test-only"),
    # What it gets.
    Option("-N --nodes=", parse_node_count),
    Option("-n --ntasks=", parse_count),
    Option("--ntasks-per-node --tasks-per-node=", parse_count),
    Option("--ntasks-per-gpu=", parse_count),
    Option("-c --cpus-per-task=", parse_count),
    Option("--cpus-per-gpu=", parse_count),
    Option("--mincpus=", parse_count),
    Option("--mem=", parse_mebibytes),
    Option("--mem-per-cpu=", parse_mebibytes),
    Option("--mem-per-gpu=", parse_mebibytes),
    Option("--gres=", parse_gres),
    Option("-G --gpus=", parse_gpus),
    Option("--gpus-per-node=", parse_gpus),
    Option("--gpus-per-task=", parse_gpus),
    Option("--exclusive[=]", one_of("user", "mcs")),
    Option("-O --overcommit"),
    Option("-m --distribution=", _check_distribution),
    # How it starts.
    Option("-D --chdir="),
    Option("--export="),
    Option("-o --output="),
    Option("-e --error="),
    Option("--open-mode=", one_of("append", "truncate")),
    # Those that get a notice.
    Option("-q --qos=", needless="the queue and the priority decide that. It is kept as a label"),
    Option("-v --verbose", needless="`cohortq show` and `cohortq why` say more"),
    Option("--mail-type=", needless=_NO_MAIL),
    Option("--mail-user=", needless=_NO_MAIL),
    Option("--time-min=", needless="a job always gets its whole --time"),
    Option("--tmp=", needless="cohortq doesn't count temporary disk space"),
    Option("-s --oversubscribe", needless="jobs share nodes anyway, and never CPUs"),
    Option("--hint=", needless=_UNBOUND),
    Option("--threads-per-core=", needless=_UNBOUND),
    Option("--ntasks-per-core=", needless=_UNBOUND),
    Option("--ntasks-per-socket=", needless=_UNBOUND),
    Option("--sockets-per-node=", needless=_UNBOUND),
    Option("--cores-per-socket=", needless=_UNBOUND),
    Option("--mem-bind=", needless=_UNBOUND),
    Option("--gpu-bind=", one_of("none", "closest"), needless=_UNBOUND),
    Option("--gres-flags=", needless=_UNBOUND),
    Option("--cpu-freq=", needless="cohortq sets no clock rates"),
    Option("--gpu-freq=", needless="cohortq sets no clock rates"),
    Option("--switches=", needless=_NO_TOPOLOGY),
    Option("--contiguous", needless=_NO_TOPOLOGY),
    Option("--network=", needless=_NO_TOPOLOGY),
    Option("--profile=", needless="`cohortq show` has what a job used"),
    Option("--acctg-freq=", needless="`cohortq show` has what a job used"),
    Option("--propagate[=]", one_of("all"), needless="a job has your limits anyway"),
    # Those that are refused. Any other is refused too, but with no advice.
    Option("--reservation=", lacking="Give the nodes a taint, and use `cohortq submit --tolerate`."),
    Option("-L --licenses=", lacking="Declare them as a resource of a node, and ask for it with --gres."),
    Option("--deadline=", lacking="Give --time, and cancel the job if it is late."),
    Option("-k --no-kill[=]", lacking="A job that loses a node starts again, or fails with --no-requeue."),
    Option("--prefer=", lacking="Give --constraint, or `cohortq submit --node NAME --soft`."),
    Option("--container --container-image=", lacking="Start the container in the script."),
    Option("--gpus-per-socket=", lacking="Give --gpus-per-node."),
    Option("--uid --gid=", lacking="A job runs as the user who submits it."),
)

SBATCH_OPTIONS = OptionTable(
    *_SHARED,
    Option("-a --array=", _check_array),
    Option("--wrap="),
    Option("-W --wait"),
    Option("--parsable"),
    Option("--requeue"),
    Option("--no-requeue"),
    Option("--kill-on-invalid-dep=", one_of("yes")),
    Option("--wait-all-nodes=", one_of("0", "1")),
    Option("--ignore-pbs"),
    Option("--get-user-env[=]", needless="a job has your variables, and no login shell is run"),
    Option("-i --input=", lacking="Redirect the input in the script."),
)

SRUN_OPTIONS = OptionTable(
    *_SHARED,
    Option("--jobid="),
    Option("--pty"),
    Option("-i --input="),
    Option("-l --label"),
    Option("-u --unbuffered"),
    Option("-K --kill-on-bad-exit[=]", one_of("0", "1")),
    Option("-W --wait=", partial(parse_count, least=0)),
    Option("-r --relative=", partial(parse_count, least=0)),
    Option("--exact"),
    Option("--overlap"),
    Option("-E --preserve-env"),
    Option("--mpi=", one_of("none")),
    Option("--cpu-bind --cpu_bind=", needless=_UNBOUND),
    Option("--accel-bind=", needless=_UNBOUND),
    Option("--multi-prog", lacking="Have a script choose its program by $SLURM_PROCID."),
    Option("--x11[=]", lacking="A job can't reach your display."),
)

# The variables that sbatch reads in the place of an option.
_OPTION_OF_VARIABLE = {
    f"SBATCH_{name.upper().replace('-', '_')}": name
    for name in (
        *("account", "clusters", "constraint", "error", "export", "gpus", "gpus-per-node", "gpus-per-task", "gres"),
        *("job-name", "mem-per-cpu", "mem-per-gpu", "open-mode", "output", "partition", "qos", "reservation", "signal"),
    )
} | {"SBATCH_TIMELIMIT": "time", "SBATCH_MEM_PER_NODE": "mem", "SBATCH_ARRAY_INX": "array"}

# Of each of these groups, an option takes the place of any other that was given with less authority.
_RIVALS = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"requeue", "no-requeue"}, {"cpus-per-task", "cpus-per-gpu"})


def options_of_environment(environment: Mapping[str, str]) -> SlurmOptions:
    words = [f"--{name}={environment[each]}" for each, name in _OPTION_OF_VARIABLE.items() if environment.get(each)]
    return SBATCH_OPTIONS.read(words)[0]


def overridden(options: SlurmOptions, winners: SlurmOptions) -> SlurmOptions:
    """The options, with the winners in the place of those that they repeat or contradict."""
    beaten = {name for rivals in _RIVALS if not rivals.isdisjoint(winners) for name in rivals}
    return {name: value for name, value in options.items() if name not in beaten} | winners
