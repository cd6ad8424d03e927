"""The jobs of a chaos run. Each writes its own start and end in a journal, which the scheduler never sees."""

import random
import subprocess
import time
from collections import defaultdict
from typing import NamedTuple

from cohortq.events.errors import Unreachable
from cohortq.events.transport.streams import Sender

NODES = "n1", "n2", "n3"
NODE_CPUS, NODE_GPUS = 5, 3
NODE_TIMEOUT_S = 3
QUEUES = {
    "ml": {"cohort": "lab", "quota": {"cpu": 5}, "borrow": {"cpu": 2}, "reclaim": True, "preempt": True},
    "web": {"cohort": "lab", "quota": {"cpu": 4}, "reclaim": True, "strategy": "BestEffortFIFO"},
    "long": {"quota": {"cpu": 3}},  # Nothing preempts its jobs, so only a fault could stop one.
}
MOST_CPUS = {("ml",): 7, ("ml", "web"): 9}  # What those quotas allow these queues together.
ENOUGH_RESTARTS = 1000
FAILURE = 3

_WHO = "$COHORTQ_JOB $COHORTQ_INDEX ${COHORTQ_RANK:-0} $COHORTQ_ATTEMPT $COHORTQ_NODE $$ ${CUDA_VISIBLE_DEVICES:--}"
_WITH_DAEMON = "setsid sleep 600 > /dev/null & sleep 1"
# How often each is run, by restarts. Jobs with none are never instant, so that faults catch many of them running.
_BODIES = {0: {"sleep 0.15": 95, _WITH_DAEMON: 5}, ENOUGH_RESTARTS: {":": 930, "sleep 0.1": 64, _WITH_DAEMON: 6}}
_KINDS = {"command": 720, "call": 200, "failure": 30, "array": 20, "gang": 10, "cancelled": 15, "group": 2}
_GROUP_ROUNDS = 3
_LONG_ROUNDS = 20
# How a long job comes by a patience that no fault outlasts, or by one that grows with its age.
_LONG_TERMS = {"restarts": 0}, {"restarts": ENOUGH_RESTARTS, "lost_after": "10m"}, {"restarts": ENOUGH_RESTARTS}


class Job(NamedTuple):
    """What was asked for, and which outcomes are right."""

    queue: str
    restarts: int
    outcomes: set[str]
    indexes: range = range(1)
    ranks: int = 1  # A group has none.
    outlasts_faults: bool = False  # Whether it must run exactly once.


class Producer:
    """Submits as a careful user would: with keys, and again until it has an answer."""

    def __init__(self, link, client, journal, seed):
        self.jobs: dict[str, Job] = {}  # The accepted, by id.
        self.calls = []  # Each is a future, its Job, and its result.
        self.count = 0
        self._sender, self._client, self._journal = Sender(link), client, journal
        self._random = random.Random(seed)
        self._round = 0
        self._doomed = defaultdict(list)  # The ids to cancel, by round.
        self._publish([{"type": "quotas.applied", "queues": QUEUES}])

    def submit_up_to(self, count):
        self._round += 1
        self._cancel(self._doomed.pop(self._round, ()))
        drawn = self._next_long_jobs() if self._round % _LONG_ROUNDS == 1 else []
        while self.count < count:
            drawn += self._draw(self._pick(_KINDS))
        receipts = self._publish([request for request, _, _ in drawn])
        for (_, job, rounds), receipt in zip(drawn, receipts, strict=True):
            self.jobs[receipt["workload"]] = job
            if rounds:
                self._doomed[self._round + rounds].append(receipt["workload"])

    def _next_long_jobs(self):
        """Let those that run end. Each new one prints a line at a time until it is let go, and exits with its code."""
        self._let_long_jobs_end()
        (flag := self._journal.with_name(f"long-{self._round}")).touch()
        body = f"n=0; while [ -e {flag} ]; do n=$((n + 1)); echo $n; sleep 0.2; done; echo last $n"
        drawn = []
        for number, terms in enumerate(_LONG_TERMS):
            self.count += 1
            fails = self._random.random() < 0.3
            request = {"type": "workload.submitted", "key": f"job-{self.count}", "queue": "long", **terms}
            request["command"] = ["sh", "-c", f"{self._journalled(body)}; exit {FAILURE * fails}"]
            request["resources"] = {"cpu": 1, "gpu": number % 2}
            outlasts_faults = "lost_after" in terms or not terms["restarts"]
            job = Job("long", terms["restarts"], {"failed" if fails else "succeeded"}, outlasts_faults=outlasts_faults)
            drawn.append((request, job, 0))
        return drawn

    def _let_long_jobs_end(self):
        for flag in self._journal.parent.glob("long-*"):
            flag.unlink()

    def _journalled(self, body):
        return f"echo [start {_WHO}] >> {self._journal}; {body}; echo [end {_WHO}] >> {self._journal}"

    def finish(self):
        self._let_long_jobs_end()
        self._cancel([identity for due in self._doomed.values() for identity in due])

    def _draw(self, kind):
        """Requests, each with its Job and the rounds after which it is cancelled."""
        self.count += 1
        queue, restarts = self._random.choice(["ml", "web"]), self._pick({0: 15, ENOUGH_RESTARTS: 85})
        script = self._journalled(self._pick(_BODIES[restarts]))
        job = Job(queue, restarts, {"succeeded"} if restarts else {"succeeded", "failed"})
        options = {"queue": queue, "restarts": restarts, "priority": self._pick({0: 9, 5: 1})}
        plain = {"type": "workload.submitted", "key": (key := f"job-{self.count}")}
        request = plain | options | {"command": ["sh", "-c", script]}
        match kind:
            case "command":
                extras = {}, {"env": {"SOME": "thing"}}, {"resources": {"cpu": 1, "gpu": 1}}
                return [(request | self._random.choice(extras), job, 0)]
            case "failure":
                failing = {"command": ["sh", "-c", f"{script}; exit {FAILURE}"], "retries": min(restarts, 1)}
                return [(request | failing, job._replace(outcomes={"failed"}), 0)]
            case "array":
                return [(request | {"array": "0-9"}, job._replace(indexes=range(10)), 0)]
            case "gang":
                return [(request | {"replicas": 2, "strategy": "SPREAD"}, job._replace(ranks=2), 0)]
            case "cancelled":
                return [(request, job._replace(outcomes=job.outcomes | {"cancelled"}), 1)]
            case "group":
                group = plain | {"name": key, "queue": queue, "reserve": True, "replicas": 2, "strategy": "SPREAD"}
                inside = plain | {"key": f"{key}-inside", "group": key, "restarts": restarts, "array": "0-3"}
                removed = job._replace(outcomes={"succeeded", "failed", "cancelled"})
                return [
                    (group, removed._replace(ranks=0), _GROUP_ROUNDS),
                    (inside | {"command": request["command"]}, removed._replace(indexes=range(4)), 0),
                ]
        call = self._client.options(**options).submit(subprocess.check_output, f"{script}; printf {key}", shell=True)
        self.calls.append((call, job, key.encode()))
        return []

    def _pick(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _cancel(self, ids):
        self._publish([{"type": "workload.cancelled", "workload": identity} for identity in ids])

    def _publish(self, events):
        while events:
            try:
                receipts = self._sender.ask(events)["receipts"]
            except Unreachable:
                time.sleep(0.1)
            else:
                assert not any("error" in receipt for receipt in receipts), receipts
                return receipts
        return []
