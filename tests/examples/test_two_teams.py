"""The story that `make example` tells, with fewer files."""

import re
import subprocess
import sys

from tests.harness import ROOT

USERS = ["ana", "ben", "carol"]
PLAY = """
import two_teams
two_teams.FILES = 200
with two_teams.two_nodes():
    two_teams.tell_the_story()
"""


def test_the_story_ends_with_everyones_usage_and_a_log_that_verifies():
    played = subprocess.run([sys.executable, "-c", PLAY], cwd=ROOT / "examples", capture_output=True, text=True)

    assert played.returncode == 0, played.stderr
    assert sorted(re.findall(r"^  (\w+) +1 +\d", played.stdout.partition("usage --by user")[2], re.MULTILINE)) == USERS
    assert played.stdout.endswith("Verified: there is no difference.\n")
