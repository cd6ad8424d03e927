"""Tools that speak only Slurm run unchanged. Only submitit is installed for CI, so the others' tests usually skip."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.harness import PATIENCE_S

SUBMITIT = """
import time, submitit

class Training(submitit.helpers.Checkpointable):
    epoch = 0

    def __call__(self):
        self.epoch += 1
        if self.epoch == 1:
            time.sleep(600)
        return f"epoch {self.epoch}"

executor = submitit.AutoExecutor(folder="logs/%j", cluster="slurm")
executor.update_parameters(timeout_min=1, slurm_signal_delay_s=60 - WARNED_AFTER_S)
training = executor.submit(Training())
executor.update_parameters(timeout_min=5, slurm_signal_delay_s=90, slurm_array_parallelism=2, mem_gb=1)
squares = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
print([job.result() for job in squares], training.result())
print("Requeued" in training.stdout(), training.get_info(mode="force")["JobID"] == training.job_id)
"""

DASK = """
from dask.distributed import Client
from dask_jobqueue import SLURMCluster

options = {"host": "127.0.0.1", "dashboard_address": None}
with SLURMCluster(cores=1, memory="1GiB", walltime="00:05:00", scheduler_options=options) as cluster:
    cluster.scale(jobs=2)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        print(sum(client.gather(client.map(abs, range(-100, 0)))))
"""

SNAKEFILE = """
rule all:
    input: "total.txt"

rule part:
    output: "part-{n}.txt"
    threads: 2
    resources: runtime=5, mem_mb=1000
    shell: "echo {wildcards.n} $SLURM_CPUS_PER_TASK > {output}"

rule total:
    input: expand("part-{n}.txt", n=[1, 2])
    output: "total.txt"
    shell: "cat {input} > {output}"
"""


@pytest.fixture
def python(slurm_cluster, tmp_path):
    def run(package, *arguments):
        if not find_spec(package):
            pytest.skip(f"{package} isn't installed.")
        options = {"cwd": tmp_path, "env": slurm_cluster.cli.env, "text": True, "timeout": 4 * PATIENCE_S}
        done = subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.timeout(300)
def test_submitit_runs_an_array_and_requeues_a_checkpoint_at_its_time_limit(python):
    program = SUBMITIT.replace("WARNED_AFTER_S", "8")  # By then it must have its handler, even on a busy machine.
    assert python("submitit", "-c", program) == "[4, 9, 16] epoch 2\nTrue True\n"


@pytest.mark.timeout(300)
def test_dask_jobqueue_starts_workers_and_cancels_them(python, slurm_cluster):
    assert python("dask_jobqueue", "-c", DASK) == "5050\n"
    assert [job for job in slurm_cluster.cli.json("list") if job["name"] == "dask-worker"] == []


@pytest.mark.timeout(300)
def test_snakemake_runs_a_workflow(python, tmp_path):
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    flags = "--executor slurm --jobs 2 --slurm-init-seconds-before-status-checks 2 --seconds-between-status-checks 1"
    python("snakemake_executor_plugin_slurm", "-m", "snakemake", *flags.split())
    assert (tmp_path / "total.txt").read_text() == "1 2\n2 2\n"
