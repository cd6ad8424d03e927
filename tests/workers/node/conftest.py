"""A bench on which real processes run under guards, with no Redis."""

import asyncio
import os

import pytest

from cohortq.events.transport.connection import connect
from cohortq.workers.node.output.files import OutputFiles
from cohortq.workers.node.processes.guard_folder import GuardFolders
from cohortq.workers.node.processes.guard_pool import GuardPool
from tests.harness import eventually


class Bench:
    def __init__(self, folder):
        self.folder, self.loop = folder, asyncio.new_event_loop()
        self.folders = GuardFolders(folder / ("too-long-for-a-socket" * 6), "n1", connect("unix:///never-used"))
        self.guards = self.new_pool()

    def new_pool(self, history="h"):
        files = OutputFiles(self.folder, history, "n1")
        return GuardPool(self.loop, "n1", self.folders.of_history(history), self.folder / "scratch", files, 1 << 20)

    def start(self, *argv, directory="", environment=None, **options):
        self.exit = self.loop.create_future()
        directory = str(self.folder) if directory == "" else directory
        environment = environment or {"PATH": os.environ["PATH"]}
        options = {"output": f"{self.folder}/logs/0"} | options
        return self.guards.spawn(argv, environment, directory, self.exit.set_result, **options)

    def adopt(self):
        """As the next worker would. `wait` then waits for the last command that is found."""
        self.guards.close()
        self.guards, self.exit = self.new_pool(), self.loop.create_future()
        found = self.guards.adopt()
        for last in found[-1:]:
            last.process.on_exit = self.exit.set_result
            if last.exit:
                self.exit.set_result(last.exit)
        return found

    def wait(self):
        return self.loop.run_until_complete(asyncio.wait_for(self.exit, 60))

    def run(self, *argv, **options):
        self.start(*argv, **options)
        return self.wait()

    def output(self, suffix=".out"):
        return (self.folder / f"logs/0{suffix}").read_text()

    def await_file(self, name):
        eventually((self.folder / name).exists)
        return (self.folder / name).read_text()


@pytest.fixture
def bench(tmp_path, cli):  # `cli` kills any command that is left.
    bench = Bench(tmp_path)
    yield bench
    bench.guards.close()
    bench.loop.close()
