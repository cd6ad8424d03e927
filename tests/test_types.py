"""mypy catches the mistakes that are easiest to make where one layer meets another."""

import re
import subprocess
import sys

import pytest

from tests.harness import ROOT

# What the mistake is: the file, a line's text, and that text with the mistake.
MISTAKES = {
    "a misspelt field of a submission": ("services/intake/submission.py", 'fact["retries"] =', 'fact["retrys"] ='),
    "the wrong handler in the fold": ("projections/fold/__init__.py", "grants.task_started(", "grants.task_finished("),
    "no handler in the fold": ("projections/fold/__init__.py", ' | "token.revoked"', ""),
    "a misspelt report of a node": ("services/node/machine.py", '"type": "task.started"', '"type": "task.stated"'),
    "wrong arguments for the node's machine": (
        "workers/node/incarnation.py",
        "tell(Machine.alarm_rang, alarm)",
        "tell(Machine.alarm_rang, alarm.purpose)",
    ),
    "a misspelt fact of the leader": ("workers/scheduler/leader.py", '"type": "term.started"', '"type": "term.stated"'),
}
REPORTED_AT = {"no handler in the fold": "assert_never(event)"}  # The others are reported where they are.


def test_mypy_rejects_each_mistake(tmp_path):
    pytest.importorskip("mypy")
    sources = {path: (ROOT / path).read_text() for path, _, _ in MISTAKES.values()}
    places = {}
    for mistake, (path, right, wrong) in MISTAKES.items():
        assert right in sources[path], f"{path} has changed, so {mistake} needs another place"
        before = sources[path].partition(REPORTED_AT.get(mistake, right))[0]
        places[mistake] = path, before.count("\n") + 1
        sources[path] = sources[path].replace(right, wrong, 1)
    shadows = []
    for number, (path, source) in enumerate(sources.items()):
        (copy := tmp_path / f"{number}.py").write_text(source)
        shadows += "--shadow-file", f"cohortq/{path}", copy

    # It shares the cache of `make lint`, so whichever runs second is quick.
    mypy = subprocess.run([sys.executable, "-m", "mypy", *shadows], cwd=ROOT, capture_output=True, text=True)

    errors = re.findall(r"^cohortq/(\S+):(\d+): error", mypy.stdout, re.MULTILINE)
    accepted = [
        mistake
        for mistake, (path, line) in places.items()
        if not any(found == path and abs(int(at) - line) <= 1 for found, at in errors)  # A statement may span lines.
    ]
    assert accepted == [], mypy.stdout + mypy.stderr


def test_the_core_hardly_uses_any():
    files = [*(ROOT / "projections").rglob("*.py"), *(ROOT / "services").rglob("*.py")]
    lines = [line for file in files for line in file.read_text().splitlines() if re.search(r'\bAny\b(?!")', line)]
    assert len(lines) <= 20, lines
