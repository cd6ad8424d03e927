"""Two teams share two nodes.

Research byte-compiles the standard library, one command a file, and borrows the quota that product leaves idle. Product
then submits work of its own, and gets its share back as research's tasks finish. All of it lives in a scratch folder.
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
import threading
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

# The first two stand for long jobs. They end once we have looked at them.
PRODUCT_JOBS = """\
jobs:
  - {name: archive, queue: product, command: [sh, -c, "until [ -e seen ]; do sleep 0.2; done"]}
  - {name: index,   queue: product, command: [sh, -c, "until [ -e seen ]; do sleep 0.2; done"]}
  - {name: report,  queue: product, command: [echo, done], resources: {cpu: 2}}
"""

# What py_compile does, with half of its start-up time.
COMPILE = """\
import sys, importlib.machinery
sys.pycache_prefix = "compiled"
importlib.machinery.SourceFileLoader("module", sys.argv[1]).get_code("module")
"""


def tell_the_story() -> None:
    heading("Each team owns 2 CPUs, in one cohort")
    Path("quotas.yaml").write_text(QUOTAS)
    show("apply", "quotas.yaml")
    show("nodes")

    sources = stdlib_sources()
    heading(f"Research compiles {len(sources):,} files, and borrows what product leaves idle")
    Path("files.txt").write_text("\n".join(sources))
    Path("compile.py").write_text(COMPILE)
    compile_one = [sys.executable, "-IS", "compile.py", "{}"]
    with background(
        "run", "--name", "compile", "--queue", "research", "--each", "files.txt", "--", *compile_one
    ) as run:
        until(lambda: run.poll() is not None or cpus("research", "borrowed") == 2)
        show("queues")

        heading("Product submits, and gets its share back as research's tasks finish")
        Path("product.yaml").write_text(PRODUCT_JOBS)
        show("submit", "product.yaml")
        until(lambda: cpus("product", "used") == 2)
        show("queues")

        heading("Product's last job has to wait")
        show("why", "report")
        Path("seen").touch()
        show("wait", "report")
        if run.wait():
            sys.exit("Some files didn't compile.")
    print(f"\n{len(list(Path('compiled').rglob('*.pyc'))):,} files were compiled.")

    heading("The log still knows why that job waited")
    show("why", "report")

    heading("Every decision can be made again from the log")
    show("replay", "--verify")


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
        cohortq("up", "--no-node", "--detach")
        for name in ("n1", "n2"):
            cleanup.enter_context(background("worker", "node", "--name", name, "--resources", "cpu=2", quiet=True))
        until(lambda: len(look("nodes")) == 2)
        yield


def cohortq(*args: str) -> str:
    done = subprocess.run([*COHORTQ, *args], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"cohortq {shlex.join(args)} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def look(view: str) -> Any:
    return json.loads(cohortq(view, "--json"))


def cpus(queue: str, measure: str) -> float:
    return sum(quota[measure] for each in look("queues") if each["name"] == queue for quota in each["quotas"])


def show(*args: str) -> None:
    print(f"$ cohortq {shlex.join(args)}\n{textwrap.indent(cohortq(*args), '  ')}", end="", flush=True)


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


@contextmanager
def background(*args: str, quiet: bool = False) -> Iterator[subprocess.Popen[str]]:
    """A command that runs beside the story, in a session of its own so that Ctrl-C leaves its stopping to us."""
    output = subprocess.DEVNULL if quiet else subprocess.PIPE
    process = subprocess.Popen([*COHORTQ, *args], stdout=output, stderr=output, text=True, start_new_session=True)
    echoes = [threading.Thread(target=echo, args=(pipe,)) for pipe in (process.stdout, process.stderr) if pipe]
    try:
        if not quiet:
            print(f"$ cohortq {shlex.join(args)} &", flush=True)
        for thread in echoes:
            thread.start()
        yield process
    finally:
        while process.poll() is None:  # A node's first SIGTERM drains it, and the second stops it.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
        for thread in echoes:
            thread.join()


def echo(lines: Iterator[str]) -> None:
    for line in lines:
        print(f"  [research] {line}", end="", flush=True)


def until(condition: Callable[[], bool], timeout_s: float = 60) -> None:
    give_up_at = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > give_up_at:
            sys.exit(f"The cluster didn't get there in {timeout_s} s.")
        time.sleep(0.1)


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
