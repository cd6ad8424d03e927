"""Ctrl-C before a command has begun."""

import subprocess
import sys

import pytest

from tests.harness import PATIENCE_S

# An import that is interrupted may raise another error, as those of C extensions do.
INTERRUPTED_IMPORT = """
import signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError(name)

signal.signal(signal.SIGINT, signal.{handler})
sys.meta_path.insert(0, Interrupter())
from cohortq.cli import main
main()
"""


def interrupted(module, handler):
    script = INTERRUPTED_IMPORT.format(module=module, handler=handler)
    command = [sys.executable, "-P", "-c", script, "list", "--help"]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)


@pytest.mark.parametrize("module", ["click", "redis"])
def test_ctrl_c_during_an_import_exits_in_silence(module):
    done = interrupted(module, "default_int_handler")
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


def test_a_command_that_was_started_deaf_to_ctrl_c_stays_so():
    done = interrupted("click", "SIG_IGN")
    assert done.returncode == 0 and done.stdout.startswith("Usage: cohortq list")
