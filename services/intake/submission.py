"""Checking a submission against the cluster, and writing it as the log holds it."""

from functools import partial

import orjson

from ...events import limits, log
from ...events.errors import Refused, unknown
from ...events.ids import WorkloadId
from ...events.quota_specs import DEFAULT_QUEUE
from ...events.requests import Submit
from ...events.signals import parse_signal
from ...events.values.amounts import MILLI, Amounts, format_amounts, kinds_of
from ...events.values.arrays import count_tasks, parse_array
from ...events.values.durations import format_duration
from ...events.workload_specs import DEFAULT_RESTARTS, KIND_NOUNS, Kind, Program, WarningSignal
from ...projections.state.cluster import Cluster
from ...projections.state.names import NO_USER, meant_by
from ...projections.state.workloads import Grant, Workload
from .dependencies import add_waits
from .nesting import caller_of_submission
from .queue_rules import within_max_priority
from .streams import add_streams

# A line is never put inside an argument, which may be a script that would run it as code.
EACH_HINT = """To use a line inside an argument, write sh -c '… --lr="$1"' sh {}"""

_FLAGGED: tuple[Kind, ...] = ("group", "external", "actor", "rq")
_WAITS = frozenset({*(field for field in Submit.model_fields if field.startswith("after")), "singleton", "begin"})


def submission_fact(cluster: Cluster, now: float, request: Submit) -> log.WorkloadSubmitted:
    """The event that logs a submission, or else a refusal. Fields that have their default are left out."""
    kind = _kind(request)
    bundles = _bundles(request, kind)
    group = _group(cluster, request, kind, bundles)
    queue = group.shape.requirements["queue"] if group else _queue(cluster, request.queue)
    fact: log.WorkloadSubmitted = {
        "type": "workload.submitted",
        "workload": WorkloadId(str(cluster.seq + 1)),
        "kind": kind,
        "queue": queue,
        "bundles": bundles,
    }
    if name := _name(cluster, request, kind):
        fact["name"] = name
    if request.user:
        fact["user"] = request.user
        if cluster.shared:
            fact["owner"] = request.user
    if request.labels:
        fact["labels"] = request.labels
    if caller := request.caller and caller_of_submission(cluster, request, kind):
        fact["caller"] = caller.id
    if priority := _priority(cluster, request, queue, caller):
        fact["priority"] = priority
    _add_placement(fact, request, group)
    if time_s := request.time or (None if group else _default_time_s(cluster, queue)):
        fact["time_s"] = time_s
    elif not request.restarts and kind != "external":
        fact["uninterruptible"] = True
    program = _program(request)
    if request.signal is not None:
        program["signal"] = _warning_signal(request.signal, kind, time_s)
    if program:
        fact["program"] = program
    if request.array is not None or request.each is not None:
        _add_array(fact, request)
    if request.output or request.error or request.stdin or request.terminal:
        add_streams(fact, request)
    if kind == "command":
        _check_size_of_command(fact)
    if request.retries:
        fact["retries"] = request.retries
    if request.restarts != DEFAULT_RESTARTS:
        fact["restarts"] = request.restarts
    if request.lost_after is not None:
        if group or kind == "external":
            raise Refused(f"lost_after: {'its group decides that' if group else 'external work has no node'}.")
        fact["lost_after_s"] = request.lost_after
    if not _WAITS.isdisjoint(request.model_fields_set):
        add_waits(cluster, now, fact, request, partial(cluster.known_task, user=request.user))
    if request.held:
        fact["held"] = True
    if request.client:
        fact["client"] = request.client
    if request.detached:
        fact["detached"] = True
    return fact


def _add_placement(fact: log.WorkloadSubmitted, request: Submit, group: Workload | None) -> None:
    if request.strategy != "PACK":
        fact["strategy"] = request.strategy
    if request.selector:
        fact["selector"] = dict(sorted(request.selector.items()))
    if request.tolerations:
        fact["tolerations"] = [toleration.logged() for toleration in request.tolerations]
    if affinity := request.affinity:
        fact["affinity"] = {
            "node": affinity.node,
            "spill_on_busy": affinity.spill_on_busy,
            "spill_on_failure": affinity.spill_on_failure,
            "fail_on_busy": affinity.fail_on_busy,
        }
    if group:
        fact["group"] = group.id
    if request.bundle is not None:
        fact["bundle"] = request.bundle


def known_priority(cluster: Cluster, priority: int | str) -> int | str:
    if isinstance(priority, str) and priority not in cluster.quotas.priority_classes:
        raise unknown("priority class", priority, cluster.quotas.priority_classes)
    return priority


def _priority(cluster: Cluster, request: Submit, queue: str, caller: Grant | None) -> int | str:
    if request.priority is None:
        return within_max_priority(
            cluster, queue, caller.shape.priority if caller else cluster.quotas.default_priority()
        )
    priority = known_priority(cluster, request.priority)
    return within_max_priority(cluster, queue, priority) if request.rq else priority  # The bridge chose an RQ job's.


def _kind(request: Submit) -> Kind:
    flags = request.reserve, request.external, request.actor, request.rq
    if sum(flags) > 1:
        raise Refused("A workload can be only one of `reserve`, `external`, `actor` and `rq`.")
    kind = _FLAGGED[flags.index(True)] if True in flags else "call" if request.payload else "command"
    if kind == "command" and not (request.command and request.command[0]):
        raise Refused('command: a workload needs one, such as ["echo", "hi"], unless it is `reserve` or `external`.')
    if kind in ("call", "actor", "rq") and not (request.payload and request.context):
        raise Refused(f"payload: {KIND_NOUNS[kind]} needs a `payload` and a `context`. Submit it from Python.")
    if kind != "command" and request.command:
        raise Refused(f"command: {KIND_NOUNS[kind]} runs none.")
    return kind


def _bundles(request: Submit, kind: Kind) -> list[Amounts]:
    if request.bundles is None:
        default = {} if kind == "actor" else {"cpu": MILLI}
        bundles = [default if request.resources is None else request.resources] * (request.replicas or 1)
    elif request.resources is None and request.replicas is None:
        bundles = request.bundles
    else:
        raise Refused("Give `bundles`, or `resources` and `replicas`, but not both.")
    if len(bundles) > 1 and kind in ("call", "actor", "rq"):
        raise Refused(f"bundles: {KIND_NOUNS[kind]} has one bundle. To hold several, make a group.")
    if len(bundles) > limits.KINDS_OF_BUNDLE and (kinds := len(kinds_of(bundles))) > limits.KINDS_OF_BUNDLE:
        raise Refused(f"bundles: they are of {kinds:,} different sizes, and the limit is {limits.KINDS_OF_BUNDLE}.")
    if request.affinity and kind == "external":
        raise Refused("affinity: an external workload is placed on no node.")
    return bundles


def _name(cluster: Cluster, request: Submit, kind: Kind) -> str | None:
    name = request.name
    if name is None:
        if request.detached:
            raise Refused("A detached workload needs a name, by which it can be found again.")
        return None
    if name.isdecimal():
        raise Refused(f"name: {name} could be taken for a job's id. Put a letter in it.")
    by_user = cluster.names.get(name, {})
    for latest in by_user.get(request.user or NO_USER), meant_by(request.user, by_user):
        namesake = latest and cluster.workloads.get(latest)
        if namesake and (kind in ("actor", "group") or namesake.shape.kind in ("actor", "group")):
            raise Refused(f"name: {name!r} is taken by job {namesake.id}, and the name of an actor or group is unique.")
    return name


def _queue(cluster: Cluster, written: str | None) -> str:
    book, name = cluster.quotas, written or DEFAULT_QUEUE
    if name in book.declared or name in book.local_queues or (name == DEFAULT_QUEUE and not book.declared):
        return name
    if name != DEFAULT_QUEUE and name in book.queues:
        return name  # It is being deleted.
    known = sorted(book.declared | book.local_queues.keys())
    if name == DEFAULT_QUEUE:
        listed = ", ".join(known[:8]) + (", …" if len(known) > 8 else "")
        raise Refused(f"Queues are declared, so a job must name one: {listed}. Set `queue`, --queue or COHORTQ_QUEUE.")
    raise unknown("queue", name, known or [DEFAULT_QUEUE])


def _default_time_s(cluster: Cluster, name: str) -> float | None:
    queue = cluster.quotas.queue_behind(name)
    return queue.spec["default_time_s"] or queue.spec["max_time_s"] if queue else None


def _group(cluster: Cluster, request: Submit, kind: Kind, bundles: list[Amounts]) -> Workload | None:
    if request.group is None:
        if request.bundle is not None:
            raise Refused("bundle: it needs a `group`.")
        return None
    if (workload_id := cluster.resolve(request.group, request.user)) is None:
        whose = f" of {request.user}. For another user's, write USER/NAME" if request.group in cluster.names else ""
        raise Refused(f"There is no group {request.group!r}{whose}.")
    if (group := cluster.workloads.get(workload_id)) is None:
        raise Refused(f"The group {request.group} was removed.")
    if group.shape.kind != "group":
        raise Refused(f"{group.label} is not a group.")
    if kind in ("group", "external") or len(bundles) > 1 or request.affinity:
        raise Refused("Work in a group is one bundle that runs there. It can't be a group or gang, or name a node.")
    sizes = group.shape.bundles
    if request.bundle is not None:
        if request.bundle >= len(sizes):
            raise Refused(f"bundle: {group.label} has the bundles 0 to {len(sizes) - 1}, and not {request.bundle}.")
        sizes = [sizes[request.bundle]]
    else:
        sizes = group.shape.distinct_bundles
    if not any(all(bundle.get(name, 0) >= amount for name, amount in bundles[0].items()) for bundle in sizes):
        which = "no bundle" if request.bundle is None else f"bundle {request.bundle}"
        has = "has as much" if request.bundle is None else f"has only {format_amounts(sizes[0])}"
        raise Refused(f"It asks for {format_amounts(bundles[0])}, but {which} of {group.label} {has}.")
    return group


def _program(request: Submit) -> Program:
    program: Program = {}
    if request.command:
        program["command"] = request.command
    if request.batch:
        if not request.command:
            raise Refused("batch: only a command can be a batch job.")
        program["batch"] = "job" if request.array is None and request.each is None else "array"
    if request.script and not request.command:
        raise Refused("script: only a command can have one.")
    if request.chdir:
        program["chdir"] = request.chdir
    if request.payload:
        program["payload"] = request.payload
    if request.context:
        program["context"] = request.context
    if request.function:
        program["function"] = request.function
    if request.max_concurrency:
        if not request.actor:
            raise Refused(
                "max_concurrency: only an actor has it. To bound the calls that run at once, use max_workers."
            )
        program["max_concurrency"] = request.max_concurrency
    if parts := request.environment_parts():
        program["env"], program["env_parts"] = True, [*parts]
    return program


def _check_size_of_command(fact: log.WorkloadSubmitted) -> None:
    """Refuse a command that no process could be given, or a gang whose orders would be too large for one commit."""
    command, ranks = fact["program"]["command"], len(fact["bundles"])
    longest_line = max(fact["each"], key=len) if "each" in fact else ""
    # The kernel counts a NUL and a pointer with each argument.
    size = len("".join(command).encode(errors="replace")) + 9 * len(command) + len(longest_line) * command.count("{}")
    if size > limits.COMMAND_BYTES:
        raise Refused(
            f"command: its arguments take {size:,} bytes, and no process can be given more than "
            f"{limits.COMMAND_BYTES:,}. Put the data in a file."
        )
    if ranks > 1 and (size := len(orjson.dumps([fact["program"], longest_line]))) * ranks > limits.GANG_PROGRAM_BYTES:
        raise Refused(
            f"command: each of {ranks:,} ranks would be sent its {size:,} bytes, and the limit for all together is "
            f"{limits.GANG_PROGRAM_BYTES:,}. Put the data in a file."
        )


def _warning_signal(written: str, kind: Kind, time_s: float | None) -> WarningSignal:
    if kind != "command":
        raise Refused(f"signal: only a command can be warned, and not {KIND_NOUNS[kind]}.")
    try:
        warning = parse_signal(written)
    except Refused as error:
        raise Refused(f"signal: {error}") from None
    if time_s and warning["before_s"] >= time_s:
        before, limit = format_duration(warning["before_s"]), format_duration(time_s)
        raise Refused(f"signal: it can't be sent {before} before a time limit of {limit}. Write less after the @.")
    return warning


def _add_array(fact: log.WorkloadSubmitted, request: Submit) -> None:
    """Add the indexes of its tasks. Given both, `array` picks some of the lines of `each`."""
    if (kind := fact["kind"]) in ("group", "actor"):
        raise Refused(f"array: {KIND_NOUNS[kind]} can't be an array.")
    lines = len(request.each or ())
    spans, throttle = ([[0, lines, 1]], None) if request.array is None else parse_array(request.array)
    if request.each:
        if "{}" not in (request.command or ()):
            raise Refused(f"each: the command has no argument {{}} for the lines to take the place of. {EACH_HINT}")
        if range(*spans[-1])[-1] >= lines:
            raise Refused(f"array: `each` has {lines} lines, so the last index is {lines - 1}.")
        fact["each"] = request.each
    fact["array"] = spans
    throttle = request.throttle or throttle
    if kind == "external" and min(throttle or limits.ARRAY_TASKS, count_tasks(spans)) > limits.EXTERNAL_TASKS_AT_ONCE:
        throttle = limits.EXTERNAL_TASKS_AT_ONCE
    if throttle:
        fact["throttle"] = throttle
