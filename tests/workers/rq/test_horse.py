import os
import signal
from functools import partial

import psutil
import pytest

from cohortq.workers.rq import horse as horses
from cohortq.workers.rq.fork_server import ForkServer
from cohortq.workers.rq.horse import Assignment, Horse, HorseReport, serve_jobs
from tests.harness import eventually

ASSIGNMENT = Assignment("ticket", 1, "job", {}, "execution", 0.0)


@pytest.fixture
def start_server(monkeypatch):
    for name in horses._JOB_VARIABLES:
        monkeypatch.setenv(name, "1")
    servers = []

    def start(perform):
        servers.append(ForkServer(partial(serve_jobs, perform=perform, reuse=False)))
        return servers[-1]

    yield start
    for server in servers:
        server._socket.close()
        os.waitpid(server.pid, 0)  # A server ends by itself once its slot has gone.


def test_a_job_that_crashes_its_horse_at_once_counts_as_taken_so_it_is_not_run_again(start_server):
    horse = Horse(start_server(lambda _: os._exit(3)))

    assert horse.give(ASSIGNMENT)
    horse.wait()
    assert os.waitstatus_to_exitcode(horse.status) == 3


def test_a_horse_that_is_killed_while_it_waits_costs_no_job(start_server):
    server = start_server(lambda _: HorseReport(left_to_slot=True, result=bytes(1 << 20)))
    [waiting] = eventually(psutil.Process(server.pid).children)
    waiting.send_signal(signal.SIGKILL)
    server.await_an_exit()

    horse = Horse(server)
    assert horse.give(ASSIGNMENT)
    horse.wait()
    horse.dismiss()

    assert horse.report.result == bytes(1 << 20)
    assert horse.pid != waiting.pid
