"""From Slurm's options to the fields of a `workload.submitted` event, with the variables that its job expects."""

import os
import time
from functools import cache
from math import ceil
from typing import NamedTuple

from ..events import limits
from ..events.errors import Refused
from ..events.values.amounts import MILLI, parse_amount
from ..events.values.durations import parse_duration
from ..workers.access.local.home import cluster_name
from .allocation import NodeShare, allocate, count_of
from .command_line import SlurmOptions, comma_list
from .constraints import ReadNodes, allowed_nodes, only_node, selector_of
from .environment import SubmissionFields, job_variables, share_variables
from .job_options import parse_dependency, parse_gres, parse_warning
from .notation import MEBIBYTE, parse_moment, parse_time_limit

_LABELS = ("account", "comment", "qos", "wckey")
_STREAMS = ("output", "error")
_DEFAULT_NICE = 100


class BatchJob(NamedTuple):
    fields: SubmissionFields  # All but what it runs. Its `env` has only Slurm's variables.
    notices: list[str]


def batch_job(options: SlurmOptions, flags: SubmissionFields, nodes: ReadNodes) -> BatchJob:
    """The job that the options ask for. `flags` are the fields that cohortq's own flags set, and they win.

    The result has those fields too, but for `env` and `labels`, which add to the result's.
    """
    nodes = cache(nodes)
    check_clusters(options)
    if "replicas" in flags:
        options = options | {"nodes": str(flags["replicas"])}
        if 0 < count_of(options, "ntasks") < flags["replicas"]:
            options["ntasks"] = options["nodes"]
    resources = flags.get("resources", {})
    fixed = {name: ceil(parse_amount(name, resources[name]) / MILLI) for name in resources.keys() & {"cpu", "gpu"}}
    selector = flags.get("selector") or selector_of(options, nodes)
    shares = allocate(options, fixed, lambda: allowed_nodes(options, selector, nodes()))
    fields = _plain_fields(options) | {
        "batch": True,
        "bundles": [_bundle(each, options) | resources for each in shares],
    }
    if selector:
        fields["selector"] = selector
    if len(shares) > 1:
        fields["strategy"] = "STRICT_SPREAD"
    if "affinity" not in flags and (node := only_node(options, len(shares), nodes)):
        fields["affinity"] = {"node": node}
    fields |= {name: flags[name] for name in flags.keys() - {"resources", "replicas", "env", "labels"}}
    notices = []
    if len(shares) < count_of(options, "nodes"):
        notices.append(f"It has fewer tasks than --nodes, so it gets only {len(shares)} node(s), as in Slurm.")
    if "signal" in options and "signal" not in flags:
        fields["signal"] = _warning(options["signal"], fields.get("time"), notices)
    fields["env"] = job_variables(options, fields, shares) | share_variables(options, shares, resources)
    return BatchJob(fields, notices)


def check_clusters(options: SlurmOptions) -> None:
    """Refuse --clusters if it names any but the one that we reach."""
    if others := set(comma_list(options.get("clusters", ""))) - {"all", "-1", cluster_name()}:
        raise Refused(
            f"--clusters: this is {cluster_name()}. To reach {min(others)}, set COHORTQ_URL or COHORTQ_CLUSTER."
        )


def _plain_fields(options: SlurmOptions) -> SubmissionFields:
    """The fields that each follow from one option."""
    name = options.get("job-name", "")[: limits.NAME_LENGTH]
    labels = {label: options[label][: limits.NAME_LENGTH] for label in _LABELS if options.get(label)}
    if name.isdecimal():  # It could be taken for an id, so the label keeps it for Slurm's commands.
        name, labels["job-name"] = f"job-{name}", name
    if "," in options.get("partition", ""):
        raise Refused("--partition: a list is not supported. Name one queue, which can borrow from its cohort.")
    nice = int(options["nice"] or _DEFAULT_NICE) if "nice" in options else 0
    fields: SubmissionFields = {
        "name": name,
        "labels": labels,
        "queue": options.get("partition"),
        "priority": int(options.get("priority", 0)) - nice,
        "time": parse_time_limit(options.get("time", "0")),
        "begin": "begin" in options and parse_moment(options["begin"], time.time(), ahead=True),
        "held": "hold" in options,
        "array": options.get("array", "").strip("[]"),
        "chdir": options.get("chdir"),
        **{name: os.devnull if options[name] == "none" else options[name] for name in options.keys() & _STREAMS},
        "append": options.get("open-mode", "").lower() == "append",
        **parse_dependency(options.get("dependency", "")),
    }
    fields = {field: value for field, value in fields.items() if value}
    last = [name for name in options if name in ("requeue", "no-requeue")][-1:]
    return fields | {"restarts": 0} if last == ["no-requeue"] else fields


def _bundle(share: NodeShare, options: SlurmOptions) -> SubmissionFields:
    bundle = {each.name: each.amount for each in parse_gres(options.get("gres", ""))}
    return bundle | {"cpu": share.cpus, "gpu": share.gpus, "memory": share.mebibytes * MEBIBYTE}


def _warning(written: str, limit: object, notices: list[str]) -> str:
    receiver, name, before_s = parse_warning(written)
    if limit and before_s >= (limit_s := parse_duration(limit)):  # Slurm takes that, and warns soon after the start.
        before_s = int(limit_s // 2)
        notices.append(f"--signal: that is before the job starts, so {name} comes after half of its time.")
    return f"{receiver}{name}@{before_s}"
