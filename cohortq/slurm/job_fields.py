"""What can be shown of a job: one table for `squeue`, `sacct` and `scontrol show job`."""

import posixpath
import pwd
import time
from collections.abc import Callable
from contextlib import suppress
from math import ceil
from typing import Literal, NamedTuple

from ..events.log import dependencies_of
from ..events.values.amounts import MILLI
from ..events.values.file_patterns import fill_pattern, symbol_values
from ..events.values.hostlists import format_hostlist
from ..workers.access.local.home import cluster_name
from .jobs import STATES, SlurmJob
from .notation import MEBIBYTE, format_clock, format_moment, format_size

_KIND_OF_CONDITION = {"succeeded": "afterok", "ended": "afterany", "failed": "afternotok", "started": "after"}


class ClockTime(NamedTuple):
    seconds: float


class Timestamp(NamedTuple):
    seconds: float | None  # Since the epoch. None if it isn't known.


class Size(NamedTuple):
    size_bytes: int
    unit: str | None = None  # By default, the one that suits it.


FieldValue = str | int | ClockTime | Timestamp | Size | None


class Style(NamedTuple):
    """How one program writes values."""

    absent: str
    unknown_moment: str
    brief_clocks: bool = False
    unit: str | None = None

    def text(self, value: FieldValue) -> str:
        match value:
            case None:
                return self.absent
            case ClockTime(seconds):
                return format_clock(seconds, brief=self.brief_clocks)
            case Timestamp(seconds):
                return self.unknown_moment if seconds is None else format_moment(seconds)
            case Size(size_bytes, unit):
                return format_size(size_bytes, self.unit or unit)
        return str(value)


class JobField(NamedTuple):
    """A value, and its names in each program that has it."""

    value: Callable[[SlurmJob], FieldValue]
    squeue: str = ""  # Its heading, and then its letter for --format and its names for --Format.
    sacct: str = ""  # Its width, which is negative if it is aligned left, and then its names.
    scontrol: str = ""
    of_step: bool = False  # Whether the line of a job's `batch` step has it too.


def _elapsed_s(job: SlurmJob) -> int:
    if job.started_at is None:
        return 0
    return max(0, int(job.record["ended_at"] or time.time()) - int(job.started_at))


def _limit(job: SlurmJob, less_s: int = 0) -> FieldValue:
    return ClockTime(max(0, job.submission["time_s"] - less_s)) if "time_s" in job.submission else "UNLIMITED"


def _start(job: SlurmJob) -> Timestamp:
    return Timestamp(job.expected_start or job.submission.get("begin_at") if job.state == "PENDING" else job.started_at)


def _expected_end(job: SlurmJob) -> Timestamp:
    start, limit_s = _start(job).seconds, job.submission.get("time_s")
    return Timestamp(job.record["ended_at"] or (start and limit_s and start + limit_s))


def _cpus(job: SlurmJob) -> int:
    return ceil(job.total("cpu") / MILLI)


def _first_node(job: SlurmJob, resource: str) -> int:
    return job.submission["bundles"][0].get(resource, 0)


def _trackable_resources(job: SlurmJob) -> str:
    memory = [f"mem={format_size(size)}"] if (size := job.total("memory")) else []
    gpus = [f"gres/gpu={amount / MILLI:g}"] if (amount := job.total("gpu")) else []
    return ",".join([f"cpu={_cpus(job)}", *memory, f"node={len(job.submission['bundles'])}", *gpus])


def _gpus_per_node(job: SlurmJob) -> str:
    return f"gres:gpu:{amount / MILLI:g}" if (amount := _first_node(job, "gpu")) else "N/A"


def _dependency(job: SlurmJob) -> str | None:
    awaited = dependencies_of(job.submission) if job.reason == "Dependency" else []
    kinds = ("aftercorr" if "each" in each else _KIND_OF_CONDITION[each["until"]] for each in awaited)
    jobs = (each["workload"] + (f"_{each['index']}" if "index" in each else "") for each in awaited)
    return ",".join(f"{kind}:{job}(unfulfilled)" for kind, job in zip(kinds, jobs, strict=True)) or None


def _features(job: SlurmJob) -> str | None:
    return "&".join(map("|".join, job.submission.get("selector", {}).values())) or None


def _uid(job: SlurmJob) -> int | None:
    with suppress(KeyError):
        return pwd.getpwnam(job.record["user"] or "").pw_uid
    return None


def _cpu_used(job: SlurmJob) -> FieldValue:
    seconds = job.record.get("used", {}).get("cpu_s", 0)
    return f"{int(seconds // 60):02}:{seconds % 60:06.3f}" if 0 < seconds < 3600 else ClockTime(seconds)


def _peak_memory(job: SlurmJob) -> FieldValue:
    peak_bytes = job.record.get("used", {}).get("peak_memory_bytes")
    return None if peak_bytes is None or not job.is_step else Size(peak_bytes // 1024 * 1024, "K")


def _accounted_state(job: SlurmJob) -> str:
    if job.is_step:
        return "CANCELLED" if job.state in ("TIMEOUT", "PREEMPTED", "NODE_FAIL") else job.state
    return job.state


def _accounted_exit_status(job: SlurmJob) -> str:
    return "0:0" if job.is_stopped and not job.is_step else job.exit_status


def _memory(size_bytes: int) -> Size:
    return Size(ceil(size_bytes / MEBIBYTE) * MEBIBYTE)


def _file(job: SlurmJob, stream: Literal["output", "error"]) -> str | None:
    if not (files := job.program.get("files")) or not (pattern := files[stream] or files["output"]):
        return None
    values = symbol_values(files, job.record["id"], job.record.get("index", 0), 0, next(iter(job.nodes), "%N"))
    if job.waiting:
        values = {letter: values[letter] for letter in values if letter not in "ajJ"}
    return posixpath.join(job.program.get("chdir", ""), fill_pattern(pattern, values))


JOB_FIELDS = (
    # Which job it is.
    JobField(lambda job: job.id + ".batch" * job.is_step, "JOBID i JobArrayID", "-12 JobID", of_step=True),
    JobField(lambda job: f"{job.number}{'.batch' * job.is_step}", "JOBID A JobID", "-12 JobIDRaw", "JobId", True),
    JobField(lambda job: job.record["id"], "ARRAY_JOB_ID F ArrayJobID", scontrol="ArrayJobId"),
    JobField(lambda job: job.indexes or "N/A", "ARRAY_TASK_ID K ArrayTaskID", scontrol="ArrayTaskId"),
    JobField(lambda job: "batch" if job.is_step else job.name, "NAME j Name", "10 JobName", "JobName", True),
    JobField(lambda job: job.record["user"], "USER u UserName", "9 User"),
    JobField(_uid, "UID U UserID", "6 UID"),
    JobField(lambda job: f"{job.record['user']}({_uid(job)})", scontrol="UserId"),
    JobField(lambda job: job.record["queue"], "PARTITION P Partition", "10 Partition", "Partition"),
    JobField(lambda _: cluster_name(), "CLUSTER Cluster", "10 Cluster", of_step=True),
    JobField(lambda job: job.labels.get("account"), "ACCOUNT a Account", "10 Account", "Account", True),
    JobField(lambda job: job.labels.get("comment"), "COMMENT k Comment", "14 Comment", "Comment"),
    JobField(lambda job: job.labels.get("qos"), "QOS q QOS", "10 QOS", "QOS"),
    JobField(lambda job: job.labels.get("wckey"), "WCKEY w WCKey", "10 WCKey"),
    JobField(lambda _: None, "RESERVATION v Reservation", "20 Reservation"),
    JobField(lambda job: job.record["priority"], "PRIORITY Q p Priority PriorityLong", "10 Priority", "Priority"),
    JobField(lambda job: job.program.get("command", [None])[0], "COMMAND o Command", scontrol="Command"),
    JobField(lambda job: job.program.get("chdir"), "WORK_DIR Z WorkDir", "20 WorkDir", "WorkDir"),
    JobField(lambda job: _file(job, "output"), "STDOUT StdOut", "20 StdOut", "StdOut"),
    JobField(lambda job: _file(job, "error"), "STDERR StdErr", "20 StdErr", "StdErr"),
    JobField(lambda job: int("batch" in job.program), "BATCH_FLAG BatchFlag", scontrol="BatchFlag"),
    # How it fares.
    JobField(_accounted_state, "STATE T State", "10 State", "JobState", True),
    JobField(lambda job: STATES[job.state], "ST t StateCompact"),
    JobField(lambda job: job.reason, "REASON r Reason", "22 Reason", "Reason"),
    JobField(_dependency, "DEPENDENCY E Dependency", scontrol="Dependency"),
    JobField(lambda job: job.exit_status, "EXIT_CODE exit_code", scontrol="ExitCode"),
    JobField(_accounted_exit_status, sacct="8 ExitCode", of_step=True),
    JobField(lambda _: "0:0", sacct="15 DerivedExitCode"),
    JobField(lambda job: int(job.submission.get("restarts") != 0), "REQUEUE Requeue", scontrol="Requeue"),
    JobField(
        lambda job: max(0, job.record["attempts"] - (job.state != "PENDING")) * (job.waiting is None),
        "RESTART_COUNT RestartCnt",
        "8 Restarts",
        "Restarts",
    ),
    # When.
    JobField(
        lambda job: Timestamp(job.record["submitted_at"]), "SUBMIT_TIME V SubmitTime", "19 Submit", "SubmitTime", True
    ),
    JobField(
        lambda job: Timestamp(job.submission.get("begin_at", job.record["submitted_at"])),
        "ELIGIBLE_TIME EligibleTime",
        "19 Eligible",
        "EligibleTime",
    ),
    JobField(_start, "START_TIME S StartTime", scontrol="StartTime"),
    JobField(lambda job: Timestamp(job.started_at), sacct="19 Start", of_step=True),
    JobField(_expected_end, "END_TIME e EndTime", scontrol="EndTime"),
    JobField(lambda job: Timestamp(None if job.waiting else job.record["ended_at"]), sacct="19 End", of_step=True),
    JobField(lambda job: ClockTime(_elapsed_s(job)), "TIME M TimeUsed", "10 Elapsed", "RunTime", True),
    JobField(_elapsed_s, sacct="10 ElapsedRaw", of_step=True),
    JobField(_limit, "TIME_LIMIT l TimeLimit", "10 Timelimit", "TimeLimit"),
    JobField(lambda job: ceil(job.submission.get("time_s", 0) / 60) or "UNLIMITED", sacct="10 TimelimitRaw"),
    JobField(lambda job: _limit(job, _elapsed_s(job)), "TIME_LEFT L TimeLeft"),
    JobField(
        lambda job: ClockTime((job.started_at or job.record["ended_at"] or time.time()) - job.record["submitted_at"]),
        sacct="10 Reserved Planned",
    ),
    # Where.
    JobField(lambda job: format_hostlist(job.nodes), "NODELIST N NodeList"),
    JobField(lambda job: format_hostlist(job.nodes) or None, scontrol="NodeList"),
    JobField(lambda job: format_hostlist(job.nodes) or "None assigned", sacct="15 NodeList", of_step=True),
    JobField(
        lambda job: f"({job.reason})" if job.state in ("PENDING", "FAILED", "TIMEOUT") else format_hostlist(job.nodes),
        "NODELIST(REASON) R ReasonList",
    ),
    JobField(lambda job: next(iter(job.nodes), "n/a"), "EXEC_HOST B BatchHost", scontrol="BatchHost"),
    JobField(
        lambda job: job.submission["affinity"]["node"] if "affinity" in job.submission else "", "REQ_NODES n ReqNodes"
    ),
    JobField(lambda _: None, "SCHEDNODES Y SchedNodes"),
    JobField(_features, "FEATURES f Feature", "19 Constraints", "Features"),
    # What it asks for, and what it used.
    JobField(lambda job: len(job.submission["bundles"]), "NODES D NumNodes", "8 NNodes", "NumNodes", True),
    JobField(lambda job: len(job.submission["bundles"]), sacct="8 ReqNodes"),
    JobField(lambda job: len(job.nodes), sacct="10 AllocNodes", of_step=True),
    JobField(_cpus, "CPUS C NumCPUs", "10 AllocCPUS NCPUS", "NumCPUs", True),
    JobField(_cpus, sacct="8 ReqCPUS", of_step=True),
    JobField(lambda job: 1 if job.is_step else None, sacct="8 NTasks", of_step=True),
    JobField(lambda job: ceil(_first_node(job, "cpu") / MILLI), "MIN_CPUS c MinCPUs", scontrol="MinCPUsNode"),
    JobField(lambda job: _memory(_first_node(job, "memory")), "MIN_MEMORY m MinMemory", scontrol="MinMemoryNode"),
    JobField(lambda job: _memory(job.total("memory")), sacct="10 ReqMem"),
    JobField(_gpus_per_node, "TRES_PER_NODE b tres-per-node Gres", scontrol="TresPerNode"),
    JobField(_trackable_resources, "TRES_ALLOC tres-alloc tres", "10 ReqTRES", "TRES"),
    JobField(lambda job: _trackable_resources(job) if job.nodes else None, sacct="10 AllocTRES", of_step=True),
    JobField(lambda job: ClockTime(_elapsed_s(job) * _cpus(job)), sacct="10 CPUTime", of_step=True),
    JobField(lambda job: _elapsed_s(job) * _cpus(job), sacct="10 CPUTimeRAW", of_step=True),
    JobField(_cpu_used, sacct="10 TotalCPU", of_step=True),
    JobField(_peak_memory, sacct="10 MaxRSS", of_step=True),
    JobField(lambda _: None, sacct="10 AveRSS MaxVMSize AveVMSize AveCPU UserCPU SystemCPU MaxDiskRead MaxDiskWrite"),
)
