"""What Slurm has no answer to compare with: `#SBATCH` lines under cohortq's own commands, GPUs, and the folder."""

import subprocess

from tests.harness import PATIENCE_S

JOB = """\
#!/bin/bash
#SBATCH --job-name=theirs --gres=gpu:3 --cpus-per-task=2 --time=90 --mem=1G --mail-type=END
echo "$SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_GPUS_ON_NODE $CUDA_VISIBLE_DEVICES $SLURM_JOB_NODELIST"
for step in 1 2; do
    srun --gpus=1 -c1 sh -c "printenv CUDA_VISIBLE_DEVICES > $step; until [ -s 1 -a -s 2 ]; do sleep 0.05; done" &
done
wait; sort 1 2
"""


def test_run_reads_a_scripts_directives_and_its_steps_share_out_the_gpus(slurm_cluster, tmp_path):
    cli = slurm_cluster.cli
    slurm_cluster.start_node("g1", "cpu=4,gpu=4")
    (tmp_path / "job.sh").write_text(JOB)
    done = cli("run", "--name", "mine", "--cpus", "3", "job.sh", cwd=tmp_path)
    assert done.stdout == "mine 3 3 0,1,2 g1\n0\n1\n"
    assert "job.sh: --mail-type changes nothing here" in done.stderr
    job = cli.json("show", "mine")
    assert (job["time_s"], job["resources"]) == (5400, {"cpu": 3, "gpu": 3, "memory": 1 << 30})


def test_a_directive_that_cohortq_lacks_is_refused_and_those_of_a_mere_command_get_a_notice(slurm_cluster, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --reservation=course\n")
    assert "job.sh, line 2: --reservation is not supported" in slurm_cluster.cli.refusal(
        "submit", "job.sh", cwd=tmp_path
    )
    done = slurm_cluster.cli("submit", "--", "sh", "-e", "job.sh", cwd=tmp_path)
    assert "The #SBATCH lines of job.sh aren't read" in done.stderr


def test_a_program_that_cohortq_did_not_write_is_left_alone(cli):
    (cli.folder / "squeue").write_text("Slurm's own")
    assert "squeue is there already" in cli.refusal("slurm", ".")
    assert not (cli.folder / "sbatch").exists()


def test_a_list_of_nodes_is_expanded_with_no_cluster(cli):
    cli("slurm", "my bin")
    command = [cli.folder / "my bin/scontrol", "show", "hostnames"]
    assert subprocess.check_output(command, env={"SLURM_JOB_NODELIST": "n[2,1]"}, timeout=PATIENCE_S) == b"n2\nn1\n"


def test_a_cluster_out_of_reach_is_not_taken_for_a_job_that_is_gone(cli):
    """By these words of Slurm's, JupyterHub's batchspawner keeps a notebook through an outage."""
    cli("slurm", "bin")
    environment = cli.env | {"COHORTQ_URL": f"unix://{cli.folder}/none"}
    done = subprocess.run([cli.folder / "bin/squeue", "-j1"], env=environment, capture_output=True, timeout=PATIENCE_S)
    assert done.stderr.startswith(b"slurm_load_jobs error: Unable to contact slurm controller") and done.returncode == 1


def test_sinfo_gives_the_least_size_of_unlike_nodes_unless_it_is_to_be_exact(slurm_cluster):
    slurm_cluster.start_node("big", "cpu=16,memory=8000Mi,gpu=0")
    script = "for flag in -h -he; do sinfo $flag -n n1,n2,big -o '%c %m %D'; done"
    done = subprocess.run(script, shell=True, env=slurm_cluster.cli.env, capture_output=True, timeout=PATIENCE_S)
    assert done.stdout == b"4+ 8000 3\n4 8000 2\n16 8000 1\n"
