"""A simulated node's guards and their processes, which outlast its worker but not a reboot. They go by true time."""

from types import SimpleNamespace

from cohortq.workers.node.processes.exits import Exit
from cohortq.workers.node.processes.guard_pool import FoundCommand

KILL_S = 0.01  # How long a process takes to end on a signal that it doesn't ignore.


class Guards:
    """It stands in for both `GuardPool` and `GuardFolder`."""

    def __init__(self, world, node):
        self.world, self.node, self.folder = world, node, self
        self.files = SimpleNamespace(stem=lambda attempt, owner: attempt, root="")
        self.accounts = SimpleNamespace(last_found={})
        self.running = []
        self.journal = []  # The processes that run, and those whose end Redis may not have yet.
        self.disk_full = False
        self._boots = 0

    def boot(self):
        return f"boot-{self._boots}"

    def forget_boot(self):
        self._boots += 1

    def spawn(self, argv, environment, directory, on_exit, *, output, command=None, **_):
        if self.disk_full:
            self.node.process.call_later(0.01, on_exit, Exit(None, 0, "node_fault", "The disk is full."))
        elif output == "/probe":
            self.node.process.call_later(0.01, on_exit, Exit(0, 0))
        else:
            return Child(self, output, float(argv[1]), *command, on_exit)
        return SimpleNamespace(**dict.fromkeys(["stop", "limit_time", "forget", "charge_task"], lambda *_, **__: None))

    def lose_worker(self):
        for child in self.running:
            child.lose_worker()

    def adopt(self):
        for child in self.running:
            child.gain_worker()
        return [FoundCommand(child.record, child, child.exit) for child in self.journal]

    def lose_power(self):
        for child in self.journal:
            child.lost_power = True
        self.running, self.journal = [], []
        self.forget_boot()


class Child:
    """A job's process and its guard."""

    def __init__(self, guards, attempt, seconds, record, terms, on_exit):
        self.node, self.attempt, self.task = guards.node, attempt, attempt[:2]
        self.record, self.on_exit = record, on_exit
        self.exit = None
        self.born_at = guards.world.timeline.true_now
        self.orphaned_at = None  # Since when it has had no worker.
        self.is_killed = self.lost_power = False
        self._guards, self._terms, self._later = guards, terms, guards.world.jobs.call_later
        self._ending = self._reason = self._time_limit = self._patience = None
        random = guards.world.random
        self._stubborn = random.random() < 0.5  # It ignores SIGTERM, and so takes its whole grace.
        seconds *= random.choice([1] * 15 + [0.5, 40 if seconds < 0.1 else 1])  # A short task can outlast its lease.
        self.ends_at = self.born_at + seconds
        self._later(seconds, self._end, int(random.random() < 0.1))
        if terms["time_s"]:
            self.limit_time(terms["time_s"])
        guards.running.append(self)
        guards.journal.append(self)
        guards.world.audit.started(self)

    def _age_s(self):
        return self._guards.world.timeline.true_now - self.born_at

    def charge_task(self):
        return None

    def limit_time(self, time_s):
        if self._time_limit:
            self._time_limit.cancel()
        self._time_limit = self._later(max(0, time_s - self._age_s()), self._stop, "timeout", self._terms["grace_s"])

    def lose_worker(self):
        if self.orphaned_at is None:
            self.orphaned_at, (least_s, most_s) = self.born_at + self._age_s(), self._terms["patience_s"]
            self._patience = self._later(min(max(self._age_s(), least_s), most_s), self._give_up)

    def gain_worker(self):
        self.orphaned_at = None
        self._patience.cancel()

    def _give_up(self):
        if self in self._guards.running:
            self._guards.world.audit.guard_gave_up(self)
            self._stop("lost", 0, "No worker came in time.")

    def stop(self, grace_s, warn=False):
        self._stop("stopped", grace_s)

    def _stop(self, ending, grace_s, reason=None):
        if not self._ending:
            self._ending, self._reason = ending, reason
        self.is_killed |= not grace_s
        self._later(*((max(grace_s, KILL_S), self._end, 137) if self._stubborn else (KILL_S, self._end, 143)))

    def _end(self, code):
        if self in self._guards.running:
            self._guards.running.remove(self)
            self.exit = Exit(code, self._age_s(), self._ending, self._reason)
            if self.orphaned_at is None:
                self.node.process.call_soon(self.on_exit, self.exit)

    def forget(self):
        if self in self._guards.journal:
            self._guards.journal.remove(self)
