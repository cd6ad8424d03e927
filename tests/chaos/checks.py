"""What must be true after a chaos run. Each check yields what is wrong."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from cohortq.projections.fold import apply
from cohortq.projections.state.cluster import Cluster
from cohortq.services.replay.invariants import overdrafts, violations
from tests.chaos.work import FAILURE, MOST_CPUS, NODE_CPUS, NODE_TIMEOUT_S


class Run(NamedTuple):
    """One process, as it names itself in the journal."""

    job: str
    index: str
    rank: str
    attempt: str
    node: str
    pid: str
    gpu: str


class Evidence:
    def __init__(self, producer, events, journal, long_outputs):
        self.producer, self.events, self.long_outputs = producer, events, long_outputs
        whole = re.findall(r"\[([^][]*)]", journal.read_text())  # SIGKILL can cut a write short, at a page's end.
        self.lines = [(what, Run(*who)) for what, *who in map(str.split, whole)]
        self.starts = [run for what, run in self.lines if what == "start"]
        self.complete = {run for what, run in self.lines if what == "end"}
        self.jobs = producer.jobs | {call.job: job for call, job, _ in producer.calls}
        self.outcomes = defaultdict(list)
        for event in self.logged("workload.ended"):
            self.outcomes[event["workload"]].append(event["outcome"])

    def logged(self, kind):
        return [event for event in self.events if event["type"] == kind]


def no_accepted_job_is_lost(evidence):
    submitted = {event["workload"] for event in evidence.logged("workload.submitted")}
    for identity in submitted ^ evidence.jobs.keys():
        yield f"Job {identity} is in the log but was never accepted, or the other way round."
    ran = {run[:3] for run in evidence.complete}
    for identity, job in evidence.producer.jobs.items():
        tasks = {(identity, str(index), str(rank)) for index in job.indexes for rank in range(job.ranks)}
        if evidence.outcomes[identity] == ["succeeded"] and tasks - ran:
            yield f"Job {identity} succeeded, but these never ran to their end: {tasks - ran}."


def each_job_has_one_outcome_and_a_right_one(evidence):
    for identity, job in evidence.jobs.items():
        if len(outcomes := evidence.outcomes[identity]) != 1 or outcomes[0] not in job.outcomes:
            yield f"Job {identity} has the outcomes {outcomes}, and should have one of {job.outcomes}."
    successes = Counter(
        (event["workload"], index)
        for event in evidence.logged("task.finished")
        if event["exit_code"] == 0 and not {"ending", "rank"} & event.keys()
        for index in event["indexes"]
    )
    yield from (f"Task {task} succeeded {count} times." for task, count in successes.items() if count > 1)
    for call, job, result in evidence.producer.calls:
        if call.cancelled():
            yield f"Call {call.index} of job {call.job} never ended."
        elif ((got := call.exception() or call.result()) == result) != ((call.job, call.index) in successes):
            yield f"Call {call.index} of job {call.job} gave {got!r}, which the log contradicts."
        elif job.restarts and got != result:
            yield f"Call {call.index} of job {call.job} gave {got!r}."


def no_job_with_no_restarts_starts_twice(evidence):
    starts = Counter(run[:3] for run in evidence.starts if not evidence.jobs[run.job].restarts)
    yield from (f"Task {task} started {count} times." for task, count in starts.items() if count > 1)


def long_jobs_outlast_every_fault_with_their_output_and_exit_code(evidence):
    starts = Counter(run.job for run in evidence.starts)
    codes = {event["workload"]: event["exit_code"] for event in evidence.logged("workload.ended")}
    for identity, output in evidence.long_outputs.items():
        if starts[identity] != 1 or codes.get(identity) not in (0, FAILURE):
            yield f"Job {identity} started {starts[identity]} times, and ended with the code {codes.get(identity)}."
        *counted, last = output.splitlines() or [""]
        if counted != [str(number + 1) for number in range(len(counted))] or last != f"last {len(counted)}":
            yield f"The output of job {identity} is not whole: {output[-200:]!r}."


def no_command_is_lost_before_its_patience_has_run_out(evidence):
    """No machine reboots here, so a command that began is lost only to silence, or to its guard's giving up."""
    cluster, began = Cluster(), {(run.job, run.index, run.rank, run.attempt) for run in evidence.starts}
    for event in evidence.events:
        if event["type"] == "task.finished" and event.get("ending") == "lost":
            grant, workload = cluster.grants[event["grant"]], cluster.workloads.get(event["workload"])
            index = event["indexes"][0]
            attempt = workload and workload.attempts_of(index).attempts + 1
            run = tuple(map(str, (event["workload"], index, event.get("rank", 0), attempt)))
            if grant.shape.kind == "command" and not grant.stopped and run in began:
                yield from _early_loss(event, grant, workload, evidence.jobs[workload.id])
        apply(cluster, event)


def _early_loss(event, grant, workload, job):
    if "group" in workload.shape.requirements:
        least_s = most_s = NODE_TIMEOUT_S
    else:
        least_s, most_s = 600 if job.outlasts_faults or not job.restarts else NODE_TIMEOUT_S, 600
    if "seconds" in event and event["exit_code"] is not None:  # Its guard ended it.
        if event["seconds"] < least_s:
            yield f"Event {event['seq']} shows a guard that gave up after {event['seconds']:.1f} s."
    elif silences := [node.silent_since for node in grant.silent_nodes()]:
        since = min(silences)
        if event["time"] - since + 0.01 < min(max(since - grant.admitted_at, least_s), most_s):
            yield f"Event {event['seq']} loses job {workload.id} after a silence of {event['time'] - since:.1f} s."
    else:
        yield f"Event {event['seq']} loses job {workload.id} on a node that was not silent: {event.get('reason')}"


def no_node_or_gpu_is_overcommitted(evidence):
    for running in _side_by_side(evidence, evidence.complete):
        if max(Counter(run.node for run in running).values()) > NODE_CPUS:
            yield f"A node of {NODE_CPUS} CPUs ran these at once: {running}."
        if len(gpus := [(run.node, run.gpu) for run in running if run.gpu != "-"]) > len(set(gpus)):
            yield f"Two of these shared a GPU: {running}."


def no_quota_is_exceeded(evidence):
    """A paused node's stale attempts run on after their quota was taken back, so only those that succeeded count."""
    latest = {run[:3]: run for run in evidence.starts if evidence.outcomes[run.job] == ["succeeded"]}
    for running in _side_by_side(evidence, evidence.complete.intersection(latest.values())):
        for queues, cpus in MOST_CPUS.items():
            if sum(evidence.jobs[run.job].queue in queues for run in running) > cpus:
                yield f"{queues} may have {cpus} CPUs, and ran these at once: {running}."


def the_log_keeps_its_books(evidence):
    cluster = Cluster()
    for event in evidence.events:
        apply(cluster, event)
        if event["type"] == "workload.admitted":
            yield from overdrafts(cluster, event["seq"])
    yield from violations(cluster)
    yield from (f"Grant {grant} never ended." for grant in cluster.grants)
    yield from (f"An event was rejected: {event['reason']}" for event in evidence.logged("event.rejected"))


def _side_by_side(evidence, runs):
    """At each start of one of these runs, those of them that had begun and not ended. Each has one CPU."""
    running = set()
    for what, run in evidence.lines:
        if what == "end":
            running.discard(run)
        elif run in runs:
            running.add(run)
            yield running


CHECKS = (
    no_accepted_job_is_lost,
    each_job_has_one_outcome_and_a_right_one,
    no_job_with_no_restarts_starts_twice,
    long_jobs_outlast_every_fault_with_their_output_and_exit_code,
    no_command_is_lost_before_its_patience_has_run_out,
    no_node_or_gpu_is_overcommitted,
    no_quota_is_exceeded,
    the_log_keeps_its_books,
)
