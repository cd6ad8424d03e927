"""`scontrol show`: jobs, nodes, partitions and the configuration."""

from collections.abc import Iterator

from ...events.errors import Refused
from ...events.values.arrays import NUMBERED_INDEXES
from ...events.values.hostlists import format_hostlist, parse_hostlist
from ...projections.views.records import NodeRecord
from ...slurm import INVALID_JOB, SLURM_VERSION
from ...slurm.command_line import SlurmOptions
from ...slurm.job_fields import JOB_FIELDS, Style
from ...slurm.jobs import MIN_JOB_AGE_S, STATES, SlurmJob, parse_job_ids
from ...slurm.node_fields import Partition, allocated, capacity, features_text, gres_text, node_state, partitions_of
from ...workers.access.views import Views
from ..render.terminal import say
from .lookup import chosen_jobs, chosen_records, is_recent, open_views

_JOB_LINES = """\
JobId ArrayJobId ArrayTaskId JobName
UserId
Priority Account QOS
JobState Reason Dependency
Requeue Restarts BatchFlag ExitCode
RunTime TimeLimit
SubmitTime EligibleTime
StartTime EndTime
Partition
NodeList
BatchHost
NumNodes NumCPUs
TRES
MinCPUsNode MinMemoryNode
Features
Command
WorkDir
Comment
StdErr
StdOut
TresPerNode"""
_JOB_FIELDS = {field.scontrol: field for field in JOB_FIELDS}
_LEFT_OUT = ("BatchHost=n/a", "Comment=(null)", "TresPerNode=N/A", "StdErr=(null)", "StdOut=(null)")
_NODE_STATES = {"down*": "DOWN+NOT_RESPONDING", "draining": "MIXED+DRAIN", "drained": "IDLE+DRAIN"}


def show_subject(subject: str, which: str, options: SlurmOptions) -> None:
    views = open_views(options)
    if subject == "config":
        say("\n".join(f"{name:<23} = {value}" for name, value in _configuration(views).items()))
        return
    if subject.startswith("job"):
        blocks = list(map(_job_lines, _jobs(views, which)))
    elif subject.startswith("node"):
        nodes, partitions = {node["name"]: node for node in views.nodes()}, partitions_of(views.queues())
        if unknown := [name for name in parse_hostlist(which) if name not in nodes]:
            raise Refused(f"Node {unknown[0]} not found")
        blocks = [list(_node_lines(nodes[name], partitions)) for name in parse_hostlist(which) or nodes]
    else:
        if not (partitions := [each for each in partitions_of(views.queues()) if which in ("", each.name)]):
            raise Refused(f"Partition {which[:80]} not found")
        blocks = [_partition_lines(partition, views.nodes()) for partition in partitions]
    for lines in blocks:
        say(" ".join(lines) if "oneliner" in options else "\n   ".join(lines) + "\n")
    if not blocks:
        say(f"No {subject[:4].rstrip('si')}s in the system")


def _configuration(views: Views) -> dict[str, object]:
    """The settings that tools ask for."""
    return {
        "ClusterName": views.link.keys.cluster,
        "MaxArraySize": NUMBERED_INDEXES,
        "MinJobAge": f"{MIN_JOB_AGE_S} sec",
        "MpiDefault": "none",
        "SLURM_VERSION": SLURM_VERSION,
    }


def _jobs(views: Views, which: str) -> list[SlurmJob]:
    ids = parse_job_ids(which)
    found = chosen_records(views, {}, STATES, ids)
    jobs = [job for each, record in found if is_recent(record) for job in chosen_jobs(each, record, {}, STATES)]
    if ids and not jobs:
        raise Refused(INVALID_JOB)
    return jobs


def _job_lines(job: SlurmJob) -> list[str]:
    style, lines = Style("(null)", "Unknown"), []
    for line in _JOB_LINES.splitlines():
        names = (name for name in line.split() if job.indexes or not name.startswith("Array"))
        lines.append(" ".join(f"{name}={style.text(_JOB_FIELDS[name].value(job))}" for name in names))
    return [line for line in lines if line not in _LEFT_OUT]


def _node_lines(node: NodeRecord, partitions: list[Partition]) -> Iterator[str]:
    cpus, state = capacity(node, "cpu"), node_state(node)
    yield f"NodeName={node['name']} CoresPerSocket=1"
    yield f"CPUAlloc={allocated(node, 'cpu')} CPUEfctv={cpus} CPUTot={cpus}"
    yield f"AvailableFeatures={features_text(node)}"
    yield f"ActiveFeatures={features_text(node)}"
    yield f"Gres={gres_text(node)}"
    yield f"NodeAddr={node['address']} NodeHostName={node['name']}"
    yield f"RealMemory={capacity(node, 'memory')} AllocMem={allocated(node, 'memory')} Sockets={cpus}"
    yield f"State={_NODE_STATES.get(state, state.upper())} ThreadsPerCore=1"
    yield f"Partitions={','.join(partition.name for partition in partitions)}"
    for name, amount in ("CfgTRES", capacity), ("AllocTRES", allocated):
        gpus = f",gres/gpu={amount(node, 'gpu')}" if amount(node, "gpu") else ""
        yield f"{name}=cpu={amount(node, 'cpu')},mem={amount(node, 'memory')}M{gpus}"
    if node["reason"]:
        yield f"Reason={node['reason']}"


def _partition_lines(partition: Partition, nodes: list[NodeRecord]) -> list[str]:
    cpus, mebibytes, gpus = (sum(capacity(node, name) for node in nodes) for name in ("cpu", "memory", "gpu"))
    return [
        f"PartitionName={partition.name}",
        f"Default={'YES' if partition.is_default else 'NO'}",
        f"DefaultTime={partition.time('default_time_s', 'NONE', brief=False)}",
        f"MaxNodes=UNLIMITED MaxTime={partition.time('max_time_s', 'UNLIMITED', brief=False)} MinNodes=0",
        f"Nodes={format_hostlist(node['name'] for node in nodes) or '(null)'}",
        f"State={'UP' if partition.is_up else 'DOWN'} TotalCPUs={cpus} TotalNodes={len(nodes)}",
        f"TRES=cpu={cpus},mem={mebibytes}M,node={len(nodes)}" + (f",gres/gpu={gpus}" if gpus else ""),
    ]
