"""What must hold after every step, judged by the log and by the processes that really ran."""

from collections import Counter, defaultdict

import orjson

from cohortq.events.codec import Position, decode, position_of
from cohortq.events.values.amounts import GPU, MILLI
from cohortq.projections.fold import apply, fold
from cohortq.projections.state.cluster import Cluster
from cohortq.services.cycle.cycle import schedule
from cohortq.services.passes.current import Pass
from cohortq.services.replay.invariants import overdrafts, violations
from cohortq.services.replay.verify import verify
from tests.protocol.patience import Heartbeats, patience_s

MOST_ADMISSIONS = 30  # Far more than a task's retries, restarts and preemptions add up to.


class Broken(Exception):
    pass


def require(holds, complaint):
    if not holds:
        raise Broken(complaint)


class Audit:
    """Workers survive what is raised inside them, so it only takes notes there, and judges between steps."""

    def __init__(self, timeline, store, keys):
        self.cluster, self.events = Cluster(), []
        self.complaints = []
        self.log = store.stream(keys.log).entries
        self._timeline, self._store, self._keys = timeline, store, keys
        self._heartbeats = Heartbeats(timeline)
        store.on_publish = self._heartbeats.note
        self._given_up = set()  # The grants whose processes the scheduler no longer counts on, though they may run.
        self._unjudged = []
        self._children = defaultdict(list)  # By task.
        self._submissions = {}  # By key.
        self._accepted = {}  # What clients were told, by key.
        self._outcomes = {}
        self._admissions = Counter()  # By task.
        self._retries = Counter()

    def started(self, child):
        self._unjudged.append(child)

    def guard_gave_up(self, child):
        patience = patience_s(self._whose_patience(child.task[0]), child.orphaned_at - child.born_at)
        if self._timeline.true_now + 0.001 < child.orphaned_at + patience:
            self.complaints.append(f"A guard ended job {child.task[0]} before its patience ran out.")

    def _whose_patience(self, job):
        """A job's submission, or that of its group."""
        submission = self.events[int(job) - 1]
        return self._whose_patience(submission["group"]) if "group" in submission else submission

    def answered(self, events, receipts):
        for event, receipt in zip(events, receipts, strict=True):
            if event["type"] == "workload.submitted" and "error" not in receipt:
                self._accepted[event["key"]] = receipt["workload"]

    def after_step(self):
        if self.complaints:
            raise Broken(self.complaints[0])
        if len(self.log) > len(self.events):
            self._judge_commit()
        while self._unjudged:
            self._judge_start(self._unjudged.pop(0))

    def _judge_commit(self):
        writer, leader = (self._store.writers[key.encode()] for key in (self._keys.log, self._keys("term")))
        require(writer is leader, f"{writer.name} wrote to the log after it was deposed.")
        after = position_of(self.events[-1]) if self.events else Position()
        for event in decode([fields[1] for _, fields in self.log[len(self.events) :]], after):  # It refuses any gap.
            self.events.append(event)
            self._judge_event(event)
            apply(self.cluster, event)
            if event["type"] in ("workload.admitted", "grant.reinstated"):
                self.complaints += overdrafts(self.cluster, event.get("grant", event["seq"]))
        self.complaints += violations(self.cluster)

    def _judge_event(self, event):
        job = event.get("workload")
        match event:
            case {"type": "workload.submitted", "key": key}:
                require(self._submissions.setdefault(key, event) is event, f"The request {key} made two jobs.")
            case {"type": "workload.ended"}:
                require(self._outcomes.setdefault(job, event) is event, f"Job {job} has two outcomes.")
            case {"type": "workload.admitted", "index": index}:
                self._admissions[job, index] += 1
                require(self._admissions[job, index] < MOST_ADMISSIONS, f"Job {job} is admitted over and over.")
            case {"type": "task.requeued", "spends": "retry"} | {"reason": "It was requeued on request."}:
                self._retries.update((job, index) for index in event["indexes"])
            case {"type": "term.started"}:
                self._heartbeats.note_term()
            case {"type": "node.unreachable", "node": node}:
                self._heartbeats.note_verdict(node)
            case {"type": "grant.reinstated", "grant": grant}:
                self._given_up.discard(grant)
            case {"type": "bundle.returned", "reason": reason} if "silent" in reason:
                self._judge_lost_bundles(event, self.cluster.grants[event["grant"]])
            case {"type": "task.finished", "node": _, "exit_code": None, "ending": "lost" | "stopped"}:
                self._judge_loss(event, self.cluster.grants[event["grant"]])
            case {"type": "task.finished", "node": _, "exit_code": int(code)} if "cause" not in event:
                for index in event["indexes"]:
                    self._judge_exit(event, index, code)

    def _processes_of(self, event, index):
        children, launch = self._children[event["workload"], index], (event["grant"], event.get("rank"))
        return [child for child in children if (child.record["grant"], child.record["rank"]) == launch]

    def _judge_exit(self, event, index, code):
        """It must be the process's own. A node ends one unasked only if it is told to stop, or has no worker."""
        children = [child for child in self._processes_of(event, index) if child.exit and child.exit.code == code]
        require(children, f"Event {event['seq']} gives an attempt an exit that it never had.")
        grant, child = self.cluster.grants[event["grant"]], children[0]
        if event.get("ending") in ("lost", "stopped") and not grant.stopped:
            is_cancelled = grant.tasks[event["workload"], index] == "void"
            require(
                is_cancelled or child.exit.ending == "lost" or child.node.was_told_to_stop,
                f"Event {event['seq']} shows that {child.node.name} ended job {event['workload']} for no reason.",
            )

    def _judge_loss(self, event, grant):
        """A process whose end nobody reports must have lost its power, or run out of patience. One rank dooms all."""
        self._given_up.add(grant.id)
        if grant.stopped:
            return
        submission, nodes = self._whose_patience(event["workload"]), [each.node.name for each in grant.placements]
        for child in self._processes_of(event, event["indexes"][0]):
            ran_out = any(self._heartbeats.ran_out(node, submission, child.born_at) for node in nodes)
            require(
                ran_out or child.lost_power,
                f"Event {event['seq']} loses job {event['workload']} before its patience ran out.",
            )

    def _judge_lost_bundles(self, event, grant):
        for placement in (grant.placements[number] for number in event["bundles"]):
            require(
                placement.phase != "committed"
                or self._heartbeats.ran_out(placement.node.name, self._whose_patience(grant.workload), 0),
                f"Event {event['seq']} takes a bundle of group {grant.workload} before its patience ran out.",
            )

    def _judge_start(self, child):
        name = "Task {1} of job {0}".format(*child.task)
        earlier = [each for each in self._children[child.task] if each.attempt.rank == child.attempt.rank]
        self._children[child.task].append(child)
        submission = self.events[int(child.task[0]) - 1]
        if submission.get("restarts") == 0:
            require(len(earlier) <= self._retries[child.task], f"{name} started twice, with restarts at 0.")
        require(all(each.attempt != child.attempt for each in earlier), f"{name} has two attempts of one number.")
        counted_on = [each for each in [*earlier, child] if each.record["grant"] not in self._given_up]
        rivals = [each for each in counted_on if each is not child and each in each.node.guards.running]
        require(not rivals or child not in counted_on, f"{name} runs twice at once.")
        self._judge_load(child.node)

    def _judge_load(self, node):
        """A process that was just killed still has its GPUs. Its CPUs are as good as free."""
        used, shares = Counter(), Counter()
        for child in node.guards.running:
            amounts = child.record["amounts"]
            used.update({} if child.is_killed else amounts)
            shares.update({device: min(amounts[GPU], MILLI) for device in child.record["devices"]})
        for resource, amount in used.items():
            require(amount <= node.resources[resource] * MILLI, f"{node.name} runs more than its {resource} holds.")
        require(max(shares.values(), default=0) <= MILLI, f"{node.name} shares a GPU beyond its whole.")

    def at_rest(self):
        """Trying all parked work afresh, on a copy of the state, must start none."""
        cluster = fold(self.events)
        pass_ = Pass(cluster, cluster.now)
        pass_.last_fact = cluster.seq
        for shape in cluster.shapes.values():
            pass_.agenda.wake(shape, cluster.seq)
        schedule(pass_)
        for event in pass_.events:
            require(event["type"] != "workload.admitted", f"Job {event.get('workload')} fits, but nothing woke it.")

    def at_the_end(self, clients):
        for key, job in self._accepted.items():
            require(self._submissions.get(key, {}).get("workload") == job, f"Job {job} was accepted, and then lost.")
        for submission in self._submissions.values():
            require(submission["workload"] in self._outcomes, f"Job {submission['workload']} has no outcome.")
        for client in clients:
            entries = self._store.stream(self._keys.mailbox(client.id)).entries
            mail = [each for _, fields in entries for each in orjson.loads(fields[1])]
            told = sorted(each["workload"] for each in mail if each["type"] == "workload.ended")
            own = sorted(each["workload"] for each in self._submissions.values() if each.get("client") == client.id)
            require(told == own, f"{client.name} has the jobs {own}, and was told of the end of {told}.")
        difference = verify(Cluster(), self.events).difference
        require(difference is None, difference)
