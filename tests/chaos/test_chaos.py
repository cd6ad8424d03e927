"""The short form of `make chaos`."""

import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a job's whole process tree")
@pytest.mark.timeout(600)
def test_no_job_is_lost_and_no_process_left_while_every_role_is_killed_paused_and_cut_off():
    command = [sys.executable, "-m", "tests.chaos", "--jobs", "1000", "--faults", "12", "--seed", "1"]
    assert subprocess.run(command, cwd=ROOT).returncode == 0
