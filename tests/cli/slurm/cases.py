"""Runs the cases of `cases.txt`, with whichever `sbatch` is on PATH.

The cluster has the partition `main`, and the nodes n1 and n2 with 4 CPUs and 8,000 MiB each. Each case is a bash script
in a folder of its own, and its answer is its stdout. Those whose names start with `alone:` need an idle cluster.
"""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("cases.txt")
AT_ONCE = 4

# What the cases share. Each wait ends with the case's time limit.
PRELUDE = r"""
as_JOB() { sed -E "s/(^|[^0-9a-z])$1($|[^0-9])/\1JOB\2/g"; }
once_there() { until [ -s "$1" ]; do sleep 0.05; done; }
once() { until "${@:2}" | grep "$1"; do sleep 0.2; done; }
accounted() {
    until said=$(sacct -j "$1" "${@:3}") && [ "$(grep -cE 'COMPLETED|FAILED' <<< "$said")" = "$2" ]; do sleep 0.2; done
    echo "$said"
}
"""


class Case(NamedTuple):
    name: str
    script: str
    answer: str


def read_cases():
    found = re.findall(r"^=== (.*?)\n(.*?)^---\n(.*?)(?=^=== |\Z)", FILE.read_text(), re.MULTILINE | re.DOTALL)
    return [Case(*each) for each in found]


def run_cases(cases, folder, environment, timeout_s):
    """Each case's stdout and stderr, by its name."""

    def run(case):
        (own := Path(folder, re.sub(r"\W+", "-", case.name))).mkdir()
        files = [own.with_suffix(suffix) for suffix in (".out", ".err")]
        with files[0].open("w") as stdout, files[1].open("w") as stderr:
            command = ["timeout", "--kill-after=5", str(timeout_s), "bash", "-c", PRELUDE + case.script]
            subprocess.run(command, cwd=own, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        return case.name, [file.read_text() for file in files]

    alone = dict(run(case) for case in cases if case.name.startswith("alone:"))
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return alone | dict(pool.map(run, [case for case in cases if case.name not in alone]))
