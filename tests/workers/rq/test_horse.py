import os
import socket

from cohortq.workers.rq import horse as horses


def test_a_job_that_crashes_its_horse_at_once_counts_as_taken_so_it_is_not_run_again(monkeypatch):
    for name in horses._JOB_VARIABLES:
        monkeypatch.setenv(name, "1")
    horse, send_fds = horses.Horse(lambda: os._exit(3)), socket.send_fds

    def send_and_await_the_crash(*arguments):
        sent = send_fds(*arguments)
        horse.exit = os.wait4(horse.pid, 0)
        return sent

    monkeypatch.setattr(socket, "send_fds", send_and_await_the_crash)
    assert horse.give()
    assert os.waitstatus_to_exitcode(horse.exit[1]) == 3
    horse.dismiss()
