"""An array through `sbatch`, here and on a real Slurm of as many slots."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.harness import ROOT, eventually

from .figures import Effort, Row
from .rig import SLOTS, live_cluster

# Slurm refills a slot about once a second, so it needs many more slots than the machine has cores to show its speed.
TASKS_ON_SLOTS = {64: 1000, SLOTS: 100}

# As Slurm's guide to high throughput advises, but with no delay before scheduling. The guide's own delays suit a large
# cluster, and here they would leave the slots idle nearly all the time.
TUNED = """\
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
MinJobAge=5
PriorityType=priority/basic
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,default_queue_depth=100
SlurmctldPort=6810-6817
SlurmctldDebug=error
SlurmdDebug=error
TaskPlugin=task/none
ProctrackType=proctrack/pgid
"""


def sbatch(effort: Effort) -> Iterator[Row]:
    """One-line array tasks through `sbatch`, each with its file of output."""
    for slots, tasks in TASKS_ON_SLOTS.items():
        with live_cluster(cpus=slots) as cluster:
            cluster.cli("slurm", "bin")
            os.environ["PATH"] = f"{cluster.cli.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
            ours = _rates(effort, slots)
        yield Row(f"{tasks:,} tasks on {slots} slots", "a second", ours, "Slurm", _rates_of_slurm(effort, slots))


def _rates(effort: Effort, slots: int) -> list[float]:
    """With the `sbatch` on PATH."""
    _run_array(effort.count(slots))
    return effort.rates(_run_array, TASKS_ON_SLOTS[slots])


def _run_array(tasks: int) -> None:
    """Each task adds a byte to a file, which marks the end. Slurm's `--wait` would notice that many seconds late."""
    with tempfile.TemporaryDirectory() as folder:
        (ended := Path(folder, "ended")).touch()
        command = ["sbatch", "--quiet", f"--array=0-{tasks - 1}", "--wrap", "echo >> ended"]
        subprocess.run(command, cwd=folder, check=True)
        while ended.stat().st_size < tasks:
            time.sleep(0.005)


def _rates_of_slurm(effort: Effort, slots: int) -> list[float]:
    """Measured in namespaces of its own, so that it reaches no network and leaves no process."""
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip"))):
        print("Skipping Slurm. It needs root, and Debian's slurmctld, slurmd and slurm-client.", file=sys.stderr)
        return []
    with tempfile.TemporaryDirectory() as folder:
        isolated = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        command = [*isolated, "sh", "-c", '"$@"; exit', "sh", sys.executable, "-m", __name__]
        command += map(str, (slots, *effort))
        environment = os.environ | {"PYTHONPATH": str(ROOT), "SLURM_CONF": f"{folder}/slurm.conf"}
        return list(map(float, subprocess.check_output(command, cwd=folder, env=environment).split()))


def _start_slurm(folder: Path, slots: int) -> None:
    host = socket.gethostname().partition(".")[0]
    folder.chmod(0o755)
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "slurm.conf").write_text(
        f"{TUNED}ClusterName=peer\nSlurmctldHost={host}(127.0.0.1)\nSlurmUser=root\nAuthInfo=socket={folder}/munge\n"
        f"StateSaveLocation={folder}\nSlurmdSpoolDir={folder}/spool\n"
        f"SlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/node.pid\n"
        f"SlurmctldLogFile={folder}/controller.log\nSlurmdLogFile={folder}/node.log\n"
        "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nSlurmdParameters=config_overrides\n"
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs={slots}\nPartitionName=main Nodes=ALL Default=YES\n"
    )
    files = {
        "key-file": "key",
        "socket": "munge",
        "pid-file": "munge.pid",
        "log-file": "munge.log",
        "seed-file": "seed",
    }
    for command in (
        ["ip", "link", "set", "lo", "up"],
        ["ip", "address", "add", "192.0.2.1/32", "dev", "lo"],  # With only a loopback address, no name resolves.
        ["munged", "--force", *(f"--{option}={folder / name}" for option, name in files.items())],
        ["slurmctld"],
        ["slurmd"],
    ):
        subprocess.run(command, check=True, stdout=sys.stderr)
    eventually(lambda: b"idle\n" in subprocess.run(["sinfo", "-ho%t"], capture_output=True).stdout)


if __name__ == "__main__":
    slots, size, runs = sys.argv[1:]
    _start_slurm(Path.cwd(), int(slots))
    print(*_rates(Effort(float(size), int(runs)), int(slots)))
