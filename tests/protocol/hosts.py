"""The machines of a simulated cluster. Each runs a real worker, which is started again whenever it dies."""

from types import SimpleNamespace

from cohortq.events.errors import Unreachable
from cohortq.events.transport.streams import Sender
from cohortq.services.node.machine import Machine
from cohortq.workers.access.presence import Presence
from cohortq.workers.node.incarnation import Incarnation
from cohortq.workers.node.processes.exits import Exit
from cohortq.workers.scheduler.process import run_scheduler
from tests.protocol.network import Connection, SimulatedLink
from tests.protocol.virtual import Event, Process, Queue, sleep


class Host:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.boot()

    def boot(self):
        self.process = Process(self.world.timeline, self.name)
        self.connection = Connection(self.world, self.process)
        self.link = SimulatedLink(self.connection, self.world.keys)
        self.process.start_thread(self.main)

    def crash(self):
        if self.process.alive:
            self.process.kill()
            self.world.outside.call_later(self.world.outage_s(), self.boot)

    def pause(self):
        self.process.pause()
        self.world.outside.call_later(self.world.outage_s(), self.process.resume)

    def cut_off(self, seconds=None):
        self.connection.cut = True
        self.world.outside.call_later(seconds or self.world.outage_s(), setattr, self.connection, "cut", False)


class Scheduler(Host):
    def main(self):
        run_scheduler(self.link)

    def pause_before_commit(self):
        self.connection.before_commit = self.pause


class Client(Host):
    """It asks until it is answered. Each request has a key, so asking again is safe."""

    def boot(self):
        self.requests = Queue()
        self.id, self._asking = None, False
        super().boot()

    @property
    def busy(self):
        return self._asking or self.requests.qsize()

    def main(self):
        sender = Sender(self.link)
        self.id = sender.id
        with Presence(self.link, sender.id, sender.id):
            while events := self.requests.get():
                self._asking = True
                for event in events:
                    if event.pop("attached", False):
                        event["client"] = sender.id
                self.world.audit.answered(events, self._ask(sender, events)["receipts"])
                self._asking = False

    def _ask(self, sender, events):
        while True:
            try:
                return sender.ask(events)
            except Unreachable:
                sleep(0.2)


class Node(Host):
    """Only its jobs' processes are make-believe. They go on while the worker is paused, and die with it."""

    def __init__(self, world, name, zone):
        self.resources = {"cpu": world.random.randint(2, 5), "gpu": world.random.randint(0, 2)}
        self.labels = {"zone": zone}
        self.children = []
        self.disk_full = False
        self.folder = SimpleNamespace(forget_boot=lambda: None)
        super().__init__(world, name)

    def boot(self):
        self.life = None
        super().boot()

    def main(self):
        join = {"type": "node.joined", "node": self.name, "resources": self.resources, "labels": self.labels}
        gpus = SimpleNamespace(ids=lambda devices: list(map(str, devices)))
        files = SimpleNamespace(stem=lambda attempt: attempt, root="")
        with Presence(self.link, f"node:{self.name}") as self.presence:
            rejoin = True
            while rejoin:
                machine = Machine({"tasks": 64, "zero_resource_tasks": 2})
                machine.join(join)
                rejoin = self._live(Incarnation(self.name, self.link, machine, self, gpus, files, self.presence))
        self.world.outside.call_soon(self.crash)

    def _live(self, life):
        self.life, ended = life, Event()
        life.ended.add_done_callback(lambda _: ended.set())
        life.open()
        ended.wait()
        life.close()
        return life.ended.result()

    def crash(self):
        self.children.clear()
        super().crash()

    def holdings(self):
        machine = self.life.machine
        return self.children or self.life.slots or list(machine.launches()) or machine._prepared

    def drain(self):
        self._signal(Machine.interrupted)

    def shut_down(self):
        self.drain()
        self.drain()

    def suspend(self):
        self._signal(Machine.suspended)

    def _signal(self, event):
        if self.life:
            self.process.call_soon(self.life.tell, event)

    def fill_disk(self):
        self.disk_full = True
        self.world.outside.call_later(self.world.outage_s(), setattr, self, "disk_full", False)

    def spawn(self, argv, environment, directory, on_exit, *, output, memory_bytes=None, command=None):
        if self.disk_full:
            self.process.call_later(0.01, on_exit, Exit(None, 0, "node_fault", "The disk is full."))
        elif output == "/probe":
            self.process.call_later(0.01, on_exit, Exit(0, 0))
        else:
            return Child(self, output, float(argv[1]), on_exit)
        return SimpleNamespace(stop=lambda grace_s, warn: None, limit_time=lambda time_s: None, forget=lambda: None)


class Child:
    """A job's process."""

    def __init__(self, node, attempt, seconds, on_exit):
        self.node, self.attempt, self.incarnation = node, attempt, node.presence.sender
        self.task = attempt[:2]
        self.order = next(
            launch.order
            for launch in node.life.slots
            if self.task in launch.tasks and (launch.rank or 0) == attempt.rank and not launch.running
        )
        self.exit = None
        self._on_exit, self._ending, self._time_s = on_exit, None, None
        self._world, self._born = node.world, node.world.timeline.now
        random = self._world.random
        self._stubborn = random.random() < 0.5  # It ignores SIGTERM, and so takes its whole grace.
        code = int(random.random() < 0.1)
        seconds *= random.choice([1] * 15 + [0.5, 40 if seconds < 0.1 else 1])  # A short task can outlast its lease.
        self._world.outside.call_later(seconds, self._end, code)
        node.children.append(self)
        self._world.audit.started(self)

    def limit_time(self, time_s):
        self._time_s = time_s
        self._world.outside.call_later(max(0, self._born + time_s - self._world.timeline.now), self._time_out, time_s)

    def _time_out(self, time_s):
        if time_s == self._time_s:
            self.stop(self.order["grace_s"], ending="timeout")

    def forget(self):
        pass

    def stop(self, grace_s, warn=False, ending="stopped"):
        self._ending = self._ending or ending
        after_s, code = (grace_s, 137) if self._stubborn else (0.01, 143)
        self._world.outside.call_later(after_s, self._end, code)

    def _end(self, code):
        if self in self.node.children:
            self.node.children.remove(self)
            self.exit = Exit(code, self._world.timeline.now - self._born, self._ending)
            self.node.process.call_soon(self._on_exit, self.exit)
