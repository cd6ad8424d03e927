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

MOST_ADMISSIONS = 30  # Far more than a task's retries, restarts and preemptions add up to.


class Broken(Exception):
    pass


def require(holds, complaint):
    if not holds:
        raise Broken(complaint)


class Audit:
    """Workers survive what is raised inside them, so it only takes notes there, and judges between steps."""

    def __init__(self, store, keys):
        self.cluster, self.events = Cluster(), []
        self.complaints = []
        self.log = store.stream(keys.log).entries
        self._store, self._keys = store, keys
        self._unjudged = []
        self._children = defaultdict(list)  # By task.
        self._submissions = {}  # By key.
        self._accepted = {}  # What clients were told, by key.
        self._outcomes = {}
        self._admissions = Counter()  # By task.
        self._retries = Counter()

    def started(self, child):
        self._unjudged.append(child)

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
            if event["type"] == "workload.admitted":
                self.complaints += overdrafts(self.cluster, event["seq"])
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
            case {"type": "task.requeued", "spends": "retry"}:
                self._retries.update((job, index) for index in event["indexes"])
            case {"type": "task.finished", "node": _, "exit_code": int(code)} if "cause" not in event:
                attempt = event["grant"], event.get("rank", 0), code
                for index in event["indexes"]:
                    children = (child for child in self._children[job, index] if child.exit)
                    exits = [(child.order["grant"], child.attempt.rank, child.exit.code) for child in children]
                    require(attempt in exits, f"Event {event['seq']} gives an attempt an exit that it never had.")

    def _judge_start(self, child):
        name = "Task {1} of job {0}".format(*child.task)
        earlier = [each for each in self._children[child.task] if each.attempt.rank == child.attempt.rank]
        self._children[child.task].append(child)
        submission = self.events[int(child.task[0]) - 1]
        if submission.get("restarts") == 0:
            require(len(earlier) <= self._retries[child.task], f"{name} started twice, with restarts at 0.")
        require(all(each.attempt != child.attempt for each in earlier), f"{name} has two attempts of one number.")
        living = self.cluster.nodes.by_incarnation
        rivals = [each for each in earlier if each in each.node.children and each.incarnation in living]
        require(not rivals or child.incarnation not in living, f"{name} runs twice at once.")
        self._judge_load(child.node)

    def _judge_load(self, node):
        used, shares = Counter(), Counter()
        for order in (child.order for child in node.children):
            used.update(order["amounts"])
            shares.update({device: min(order["amounts"][GPU], MILLI) for device in order["devices"]})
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
