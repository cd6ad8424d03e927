"""A step: the tasks that one `srun` starts inside a job."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from ...events.errors import Refused
from ...events.users import local_user
from ...events.values.file_patterns import NO_INDEX, fill_pattern, refuse_a_folder
from ...events.values.hostlists import parse_hostlist
from ...slurm.allocation import ALLOCATION_VARIABLE, NodeShare, parse_allocation
from ...slurm.command_line import SlurmOptions
from ...slurm.environment import exported
from ...slurm.steps import Placement, StepRequest, StepTask, read_step, spread, step_tasks
from ..render.terminal import notice
from .slots import Slots
from .tasks import TaskLaunch, run_tasks

# With these, the places in its first argument choose among the GPUs that the job has on the task's own node.
_WITH_OWN_GPUS = (
    "/bin/sh",
    "-c",
    'export CUDA_VISIBLE_DEVICES="$([ -z "$0" ] || echo "$CUDA_VISIBLE_DEVICES" | cut -d, -f"$0")"; exec "$@"',
)
_NOT_FOR_A_STEP = ("test-only", "dependency", "begin", "hold", "ntasks-per-gpu")
_OF_THE_JOB = (
    *("mem", "mem-per-cpu", "mem-per-gpu", "mincpus", "constraint", "signal"),
    *("partition", "priority", "nice", "account", "comment", "wckey"),
)
_PRESERVED = ("SLURM_NTASKS", "SLURM_NNODES")  # By --preserve-env.


def run_step(options: SlurmOptions, command: list[str]) -> int:
    """Start the tasks once the job has room for them, and return the highest of their exit codes."""
    if lacking := options.keys() & _NOT_FOR_A_STEP:
        raise Refused(f"--{min(lacking)} is not supported inside a job.")
    if (of_job := [f"--{name}" for name in options if name in _OF_THE_JOB]) and "quiet" not in options:
        notice(f"srun: Inside a job, the job's own settings hold in the place of {', '.join(of_job)}.")
    shares, names = _allocation()
    if "pty" in options:  # Only one task can have the terminal.
        options = options | {"ntasks": "1", "nodes": "1"}
    step = read_step(options, shares, names, os.environ)
    number, placement = _place(step, shares, overlap="overlap" in options)
    environment = exported(options.get("export", ""), os.environ)
    if "cpus-per-task" in options:
        environment["SLURM_CPUS_PER_TASK"] = options["cpus-per-task"]
    preserved = {name: os.environ[name] for name in os.environ.keys() & _PRESERVED if "preserve-env" in options}
    with ExitStack() as stack:
        files = _OutputFiles(options, stack)
        launches = [
            TaskLaunch(
                task,
                command if task.gpus is None else [*_WITH_OWN_GPUS, ",".join(str(n + 1) for n in task.gpus), *command],
                environment | {"SLURM_CPUS_ON_NODE": str(shares[task.rank].cpus or 1)} | task.variables | preserved,
                *files.of(task),
            )
            for task in step_tasks(step, number, placement, names)
        ]
        return _run_on_terminal(launches[0], options) if "pty" in options else run_tasks(launches, options)


def _place(step: StepRequest, shares: Sequence[NodeShare], *, overlap: bool) -> tuple[int, Placement]:
    """The step's number, and where it goes. Only the steps of a batch script wait for each other."""
    whole = {rank: (shares[rank].cpus, shares[rank].gpus) for rank in step.ranks}
    if not (counts := spread(step, whole)):
        raise Refused("Unable to create step: More processors or GPUs requested than the job has")
    overlapping = Placement(counts, {rank: list(range(step.gpus_for(count))) for rank, count in counts.items()})
    # A step that a task starts would wait for ever for the CPUs of that task.
    if "COHORTQ_STEPS" not in os.environ or "SLURM_STEP_ID" in os.environ:
        return 0, overlapping
    slots = Slots(os.environ["COHORTQ_STEPS"])
    return slots.next_number(), overlapping if overlap else slots.take(step, whole)


def _run_on_terminal(launch: TaskLaunch, options: SlurmOptions) -> int:
    """A task on this node takes our place, and so our terminal."""
    if launch.task.node != os.environ.get("COHORTQ_NODE"):
        from .remote_tasks import run_on_terminal

        return run_on_terminal(launch.task, launch.command)
    try:
        os.chdir(options.get("chdir", os.curdir))
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, which the task would inherit.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(launch.command[0], launch.command, launch.environment)
    except OSError as error:
        raise Refused(f"execve(): {launch.command[0]}: {error.strerror}") from None


def _allocation() -> tuple[Sequence[NodeShare], list[str]]:
    """The job's share of each of its nodes, and their names. In any but a batch job, that is this node alone."""
    here = os.environ.get("COHORTQ_NODE", "")
    if ALLOCATION_VARIABLE not in os.environ:
        gpus = len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
        return [NodeShare(tasks=1, cpus=0, gpus=gpus)], [here]
    shares = parse_allocation(os.environ[ALLOCATION_VARIABLE])
    names = parse_hostlist(os.environ.get("SLURM_JOB_NODELIST", "")) if len(shares) > 1 else [here]
    return shares, names if len(names) == len(shares) else [f"rank{rank}" for rank in range(len(shares))]


class _OutputFiles:
    """Opens the files of --output and --error. Tasks for which a pattern gives the same name share the file."""

    def __init__(self, options: SlurmOptions, stack: ExitStack) -> None:
        self._options, self._stack = options, stack
        self._opened: dict[Path, int] = {}

    def of(self, task: StepTask) -> tuple[int, int]:
        """The descriptors for the task's stdout and stderr."""
        output = self._options.get("output")
        error = self._options.get("error", output)
        return self._open("--output", output, task) if output else 1, self._open("--error", error, task) if error else 2

    def _open(self, flag: str, pattern: str, task: StepTask) -> int:
        refuse_a_folder(flag, pattern)
        name = os.devnull if pattern == "none" else fill_pattern(pattern, _symbols(os.environ | task.variables))
        if (path := Path(self._options.get("chdir", ""), name)) not in self._opened:
            appends = self._options.get("open-mode", os.environ.get("SLURM_OPEN_MODE", "")).startswith("a")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
                self._opened[path] = os.open(path, flags, 0o666)
            except OSError as error:
                raise Refused(f"{path} can't be written: {error.strerror}.") from None
            self._stack.callback(os.close, self._opened[path])
        return self._opened[path]


def _symbols(variables: Mapping[str, str]) -> dict[str, str | int]:
    """What each letter of a pattern stands for, in the task that has these variables."""
    job, step = int(variables.get("SLURM_JOB_ID") or variables["COHORTQ_JOB"]), int(variables["SLURM_STEP_ID"])
    return {
        "j": job,
        "J": f"{job}.{step}",
        "s": step,
        "A": int(variables["COHORTQ_JOB"]),
        "a": int(variables.get("SLURM_ARRAY_TASK_ID", NO_INDEX)),
        "t": int(variables["SLURM_PROCID"]),
        "n": int(variables["SLURM_NODEID"]),
        "N": variables["SLURMD_NODENAME"],
        "x": variables.get("SLURM_JOB_NAME", ""),
        "u": local_user(),
    }
