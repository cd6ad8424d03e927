"""Three people in two teams share two nodes, and nobody gives a time limit.

Ana byte-compiles the standard library, one command a file, on the quota that the other team leaves idle. That team gets
its share back, and her colleague Ben gets his turn. The log then says who used what, and what other quotas would have
done. All of it lives in a scratch folder.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

COHORTQ = [sys.executable, "-m", "cohortq"]
STDLIB = Path(sysconfig.get_path("stdlib"))
FILES = 2000
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

QUOTAS = """\
queues:
  research: {cohort: lab, quota: {cpu: 2}}
  product:  {cohort: lab, quota: {cpu: 2}}
"""

NO_LENDING = """\
queues:
  research: {quota: {cpu: 2}}
  product:  {quota: {cpu: 2}}
"""

# What py_compile does, with half of its start-up time.
COMPILE = """\
import sys, importlib.machinery
sys.pycache_prefix = "compiled"
importlib.machinery.SourceFileLoader("module", sys.argv[1]).get_code("module")
"""


def tell_the_story() -> None:
    heading("Each team owns 2 CPUs, and lends those that it leaves idle")
    Path("quotas.yaml").write_text(QUOTAS)
    show("admin", "apply quotas.yaml")

    sources = stdlib_sources()
    heading(f"Ana, of research, compiles {len(sources):,} files, and borrows product's CPUs")
    Path("files.txt").write_text("\n".join(sources))
    Path("compile.py").write_text(COMPILE)
    python = shlex.quote(sys.executable)
    show("ana", f"submit --name compile --queue research --each files.txt -- {python} -IS compile.py {{}}")
    until(lambda: tasks_done("ana/compile") >= len(sources) / 4)
    show("ana", "queues")

    heading("Carol, of product, submits, and her team gets its share back")
    Path("serve.sh").write_text("until [ -e stop ]; do sleep 0.2; done")
    show("carol", "submit --name serve --queue product --array 1-2 -- sh serve.sh")
    until(lambda: cpus_used("product") == 2)
    show("carol", "queues")

    heading("Ben, of research, has used less than Ana, so his tasks go before the rest of hers")
    show("ben", "submit --name train --queue research --array 1-12 -- sleep 1")
    until(lambda: tasks_done("ben/train") >= 3)  # From three runs, the scheduler knows how long his tasks take.
    show("ana", "why compile")

    heading("All of the work ends, and the log says who used what")
    Path("stop").touch()
    show("admin", "wait ana/compile ben/train carol/serve")
    show("admin", "usage --by user")

    heading("What if neither team had lent its idle CPUs?")
    Path("no-lending.yaml").write_text(NO_LENDING)
    show("admin", "replay --with no-lending.yaml")

    heading("Every decision can be made again from the log")
    show("admin", "replay --verify")


def stdlib_sources() -> list[str]:
    """Python's own tests include files that are broken on purpose, which are left out."""
    return [
        str(path)
        for path in sorted(STDLIB.rglob("*.py"))
        if not {"site-packages", "data"} & set(path.relative_to(STDLIB).parts) and not path.name.startswith("bad")
    ][:FILES]


@contextmanager
def two_nodes() -> Iterator[None]:
    """A cluster in a scratch folder, which becomes the current one. Nothing of it is left afterwards."""
    with tempfile.TemporaryDirectory(prefix="cohortq-") as scratch, ExitStack() as cleanup:
        for name in [name for name in os.environ if name.startswith("COHORTQ_")]:
            del os.environ[name]
        os.environ["COHORTQ_HOME"] = scratch
        os.chdir(scratch)
        cleanup.callback(subprocess.run, [*COHORTQ, "down", "--force"], capture_output=True, start_new_session=True)
        cohortq("up --no-node --detach")
        for name in ("n1", "n2"):
            cleanup.enter_context(node(name))
        until(lambda: len(look("nodes")) == 2)
        yield


def cohortq(command: str, user: str = "admin") -> str:
    """A personal cluster believes the name in LOGNAME, so one person can play all the parts."""
    arguments, environment = [*COHORTQ, *shlex.split(command)], os.environ | {"LOGNAME": user}
    done = subprocess.run(arguments, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"cohortq {command} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def look(command: str) -> Any:
    return json.loads(cohortq(f"{command} --json"))


def cpus_used(queue: str) -> float:
    return sum(quota["used"] for each in look("queues") if each["name"] == queue for quota in each["quotas"])


def tasks_done(job: str) -> int:
    return int(look(f"show {job}")["tasks"]["succeeded"])


def show(user: str, command: str) -> None:
    print(f"{user}$ cohortq {command}", flush=True)
    print(textwrap.indent(cohortq(command, user), "  "), end="", flush=True)


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


@contextmanager
def node(name: str) -> Iterator[None]:
    """A node of 2 CPUs, in a session of its own so that Ctrl-C leaves its stopping to us."""
    command = [*COHORTQ, "worker", "node", "--name", name, "--resources", "cpu=2"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        while process.poll() is None:  # A node's first SIGTERM drains it, and the second stops it.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)


def until(condition: Callable[[], bool], timeout_s: float = 120) -> None:
    give_up_at = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > give_up_at:
            sys.exit(f"The cluster didn't get there in {timeout_s} s.")
        time.sleep(0.25)


def stop_once(number: int, _: object) -> None:
    """Further signals are ignored, so that none cuts the cleaning up short."""
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    sys.exit(128 + number)


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        signal.signal(number, stop_once)
    with two_nodes():
        tell_the_story()
