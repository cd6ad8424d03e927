"""The machines of a simulated cluster. Each runs a real worker, which is started again whenever it dies."""

from types import SimpleNamespace

from cohortq.events.errors import Unreachable
from cohortq.events.transport.streams import Sender
from cohortq.services.node.machine import Machine
from cohortq.workers.access.presence import Presence
from cohortq.workers.node.incarnation import Incarnation
from cohortq.workers.scheduler.process import run_scheduler
from tests.protocol.guards import Guards
from tests.protocol.network import Connection, SimulatedLink
from tests.protocol.virtual import Event, Process, Queue, sleep


class Host:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.start()

    def start(self):
        self.process = Process(self.world.timeline, self.name)
        self.connection = Connection(self.world, self.process)
        self.link = SimulatedLink(self.connection, self.world.keys)
        self.process.start_thread(self.main)

    def crash(self, seconds=None):
        if self.process.alive:
            self.process.kill()
            self.world.outside.call_later(self.world.outage_s(seconds), self.start)

    def pause(self, seconds=None):
        self.process.pause()
        self.world.outside.call_later(self.world.outage_s(seconds), self.process.resume)

    def cut_off(self, seconds=None):
        self.connection.cut = True
        self.world.outside.call_later(self.world.outage_s(seconds), setattr, self.connection, "cut", False)

    def drop_connections(self):
        self.connection.drop()


class Scheduler(Host):
    def main(self):
        run_scheduler(self.link)

    def pause_before_commit(self):
        self.connection.before_commit = self.pause


class Client(Host):
    """It asks until it is answered. Each request has a key, so asking again is safe."""

    def start(self):
        self.requests = Queue()
        self.id, self._asking = None, False
        super().start()

    @property
    def busy(self):
        return self._asking or self.requests.qsize()

    def main(self):
        sender = Sender(self.link)
        self.id = sender.id
        with Presence(self.link, sender.id):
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
    """Only its guards and their processes are make-believe."""

    def __init__(self, world, name, zone):
        self.resources = {"cpu": world.random.randint(2, 5), "gpu": world.random.randint(0, 2)}
        self.labels = {"zone": zone}
        self.guards = Guards(world, self)
        self.was_told_to_stop = False
        super().__init__(world, name)

    def start(self):
        self.life = None
        super().start()

    def main(self):
        """It adopts, joins and serves, as `Worker` does."""
        join = {"type": "node.joined", "node": self.name, "resources": self.resources, "labels": self.labels}
        gpus = SimpleNamespace(ids=lambda devices: list(map(str, devices)))
        with Presence(self.link, f"node:{self.name}") as self.presence:
            found, rejoin = self.guards.adopt(), True
            while rejoin:
                machine = Machine({"tasks": 64, "zero_resource_tasks": 2})
                life = Incarnation(self.name, self.link, machine, self.guards, gpus, self.presence, lambda _: {})
                while found:
                    life.adopt(found.pop(0))
                machine.join(join | {"boot": self.guards.boot()})
                rejoin = self._live(life)
        self.world.outside.call_soon(self.crash)

    def _live(self, life):
        self.life, ended = life, Event()
        life.ended.add_done_callback(lambda _: ended.set())
        life.open()
        ended.wait()
        life.close()
        return life.ended.result()

    def crash(self, seconds=None):
        self.guards.lose_worker()
        super().crash(seconds)

    def reboot(self):
        self.guards.lose_power()
        self.crash()

    def holdings(self):
        machine = self.life.machine
        return self.guards.journal or self.life.slots or list(machine.launches()) or machine._prepared

    def interrupt(self):
        self.was_told_to_stop = True
        self._signal(Machine.interrupted)

    def shut_down(self):
        self.interrupt()
        self.interrupt()

    def drain(self):
        self.was_told_to_stop = True
        self._signal(Machine.drained)

    def suspend(self):
        self._signal(Machine.suspended)
        if self.life:
            self.process.call_soon(self.life.hurry)

    def _signal(self, event):
        if self.life:
            self.process.call_soon(self.life.tell, event)

    def fill_disk(self):
        self.guards.disk_full = True
        self.world.outside.call_later(self.world.outage_s(), setattr, self.guards, "disk_full", False)
