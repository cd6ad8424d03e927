"""The work that every system is given. A peer does it in a process and an empty network of its own."""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson

from tests.harness import ROOT

from .figures import Effort, percentile, seconds
from .rig import SLOTS

PIPELINED = {"calls": 10_000, "actor_calls": 10_000, "groups": 1_000, "commands": 10_000}
ROUND_TRIPS = 300
WARM_UP = 20
DATA_WARM_UP = 12  # Enough to use each page of Ray's store. In a virtual machine, a page's first use is slow.
DATA_RUNS = 10  # For each run of other work. Slow pages come back now and then, and can decide a median of three.
MIX = {0.001: 2000, 0.01: 300, 0.1: 30, 1.0: 3}  # How many tasks take each time.
LONGEST_S = 10.0
VALUE_BYTES, READERS, CHAIN_CALLS = 50 << 20, 20, 500

Results = dict[str, list[float]]  # The figure of each run, by trial.


def all_trials(system: Any, effort: Effort) -> Results:
    system.naps([0.2] * WARM_UP)  # Long enough for every slot to get a worker.
    results = {
        "short": effort.repeat(_busy_percent, system, [0.01] * effort.count(400)),
        "mixed": effort.repeat(_busy_percent, system, _mix(effort)),
    }
    if hasattr(system, "call"):
        results |= round_trips(system, effort)
    if hasattr(system, "actor_call"):
        results["actor_p50"] = round_trips(system, effort, "actor_call")["p50"]
    return results | {name: pipelined(system, name, effort) for name in PIPELINED if hasattr(system, name)}


def pipelined(system: Any, name: str, effort: Effort, count: int | None = None) -> list[float]:
    work = getattr(system, name)
    work(WARM_UP)
    return effort.rates(work, count or PIPELINED[name])


def with_data(system: Any, effort: Effort) -> Results:
    """Each run has an array that no earlier run had, so that nothing is found stored already."""
    import numpy

    array, readers = numpy.ones(effort.count(VALUE_BYTES), numpy.uint8), effort.count(READERS)
    arguments: dict[str, tuple[object, ...]] = {
        "shared_put": (array, readers),
        "shared_argument": (array, readers),
        "large_argument": (array,),
        "large_result": (len(array),),
        "handed_over": (len(array),),
        "chain": (effort.count(CHAIN_CALLS),),
    }

    def milliseconds(trial: str) -> float:
        array[:8] = list(os.urandom(8))
        return seconds(getattr(system, trial), *arguments[trial]) * 1000

    system.naps([0.2] * WARM_UP)
    results = {}
    for trial in filter(partial(hasattr, system), arguments):
        for _ in range(DATA_WARM_UP):
            milliseconds(trial)
        results[trial] = effort._replace(runs=effort.runs * DATA_RUNS).repeat(milliseconds, trial)
    return results


def round_trips(system: Any, effort: Effort, method: str = "call") -> Results:
    call = getattr(system, method)
    for _ in range(WARM_UP):
        call()
    runs = effort.repeat(lambda: [seconds(call) * 1000 for _ in range(effort.count(ROUND_TRIPS))])
    return {f"p{percent}": [percentile(run, percent) for run in runs] for percent in (50, 99)}


def _mix(effort: Effort) -> list[float]:
    """The longest task is nearly half of the work. It comes early, among short ones that it could hold back."""
    naps = [nap_s for nap_s, tasks in MIX.items() for _ in range(round(tasks * effort.size))]
    random.Random(1).shuffle(naps)
    naps.insert(len(naps) // 50, LONGEST_S * effort.size)
    return naps


def _busy_percent(system: Any, naps: list[float]) -> float:
    return 100 * sum(naps) / SLOTS / seconds(system.naps, naps)


def xargs(count: int) -> None:
    subprocess.run(["xargs", f"-P{SLOTS}", "-n1", "true"], input=b"x\n" * count, check=True)


def of_peer(package: str, effort: Effort, work: str = "all_trials") -> Results:
    """Nothing, with a notice, if it isn't installed or can't be cut off from the network."""
    loopback_up = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    isolated = ["unshare", "-n" if os.geteuid() == 0 else "-rn", *loopback_up]
    if not find_spec(package):
        print(f"Skipping {package}, which isn't installed. `make bench` installs it.", file=sys.stderr)
        return {}
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        print(f"Skipping {package}, as `unshare` and `ip` can't give it an empty network.", file=sys.stderr)
        return {}
    print(f"Measuring {package}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w") as output:
        command = [*isolated, sys.executable, "-m", __name__, package, work, *map(str, effort)]
        env = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        peer = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)
        try:
            if peer.wait():
                raise RuntimeError(f"{package} failed:\n{Path(output.name).read_text()}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(peer.pid, signal.SIGKILL)
        return orjson.loads(Path(folder, "results.json").read_bytes())


if __name__ == "__main__":
    package, work, size, runs = sys.argv[1:]
    with import_module(f".systems.{package}", __package__).started() as peer:
        Path("results.json").write_bytes(orjson.dumps(globals()[work](peer, Effort(float(size), int(runs)))))
