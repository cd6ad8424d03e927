"""Run benchmarks. Those run at full size rewrite their figures in docs/performance.md."""

import argparse
import signal
from importlib import import_module

from tests.harness import compile_sources

from . import page
from .figures import Effort

# By name: the module that has a function of that name, and the most minutes that it may take.
BENCHMARKS = {
    "peers": ("peers", 20),
    "array": ("throughput", 3),
    "sbatch": ("sbatch", 10),
    "groups": ("placement", 5),
    "affinity": ("placement", 3),
    "admissions": ("quotas", 5),
    "parked": ("quotas", 5),
    "reclaim": ("quotas", 3),
    "commands": ("commands", 20),
    "replay": ("replay", 20),
    "cursor": ("cursor", 10),
    "dashboard": ("dashboard", 20),
    "users": ("users", 10),
    "terminal": ("terminal", 5),
    "idle": ("idle", 3),
    "wide": ("wide", 10),
    "hard": ("hard", 4),
    "scale": ("scale", 30),
    "core": ("scale", 30),
    "soak": ("soak", 60),
}
PARTS_OF_PEERS = {
    "values": ("values", 5),
    "rq": ("rq_jobs", 10),
    "submissions": ("throughput", 5),
    "leases": ("throughput", 3),
}
RUNNABLE = BENCHMARKS | PARTS_OF_PEERS
QUICK = Effort(size=0.02, runs=1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(RUNNABLE)}")
    parser.add_argument("--quick", action="store_true", help="one run of small counts, to see that it works")
    parser.add_argument("--size", type=float, metavar="SHARE", help="a share of the full counts, such as 0.1")
    asked = parser.parse_args()
    for name in asked.names:
        if name not in RUNNABLE:
            parser.error(f"there is no benchmark {name!r}. Choose from {', '.join(RUNNABLE)}.")
    compile_sources()
    effort = QUICK if asked.quick else Effort()
    for name in asked.names or BENCHMARKS:
        run(name, effort._replace(size=asked.size or effort.size))


def run(name: str, effort: Effort) -> None:
    module, limit_minutes = RUNNABLE[name]
    benchmark = getattr(import_module(f".{module}", __package__), name)

    def give_up(*_: object) -> None:
        raise SystemExit(f"{name} took more than {limit_minutes} minutes, so it was stopped.")

    print(f"\n{name}: {benchmark.__doc__}\n", flush=True)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(limit_minutes * 60)
    rows = list(benchmark(effort))
    signal.alarm(0)
    print(page.table(rows), flush=True)
    if effort == Effort() and not any(row.is_incomplete for row in rows):
        page.record(name, rows)


if __name__ == "__main__":
    main()
