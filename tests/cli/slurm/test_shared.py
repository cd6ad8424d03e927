"""Slurm's programs on a shared cluster."""

JOB = """\
#!/bin/sh
#SBATCH --ntasks=2 --output=out
srun id -un
squeue --noheader --me --format='%u %T'
"""


def test_a_script_runs_as_its_owner_and_others_can_see_but_not_cancel_it(lab):
    programs = lab.folder / "bin"
    lab.root("slurm", programs)
    lab.alice.write("job.sh", JOB)
    held = lab.alice.shell("sbatch --parsable --hold --wrap true").stdout.strip()
    assert lab.bob.shell("scancel --me; squeue -h -u alice -o %i").stdout == f"{held}\n"
    assert "alice" in lab.bob.shell(f"scancel {held}", check=False).stderr
    assert lab.alice.shell(f"scancel {held}; sbatch -WQ job.sh; cat out").stdout == "alice\nalice\nalice RUNNING\n"


def test_its_owner_can_lift_an_admin_s_uhold_but_not_their_hold(lab):
    lab.root("slurm", lab.folder / "bin")
    job = lab.alice.shell("sbatch --parsable --begin now+1hour --wrap true").stdout.strip()
    lab.root.shell(f"scontrol hold {job}")
    refused = lab.alice.shell(f"squeue -h -j {job} -o %r; scontrol release {job}", check=False)
    assert refused.stdout == "JobHeldAdmin\n" and "only an admin can release it" in refused.stderr
    lab.root.shell(f"scontrol uhold {job}")
    lab.alice.shell(f"scontrol release {job}; scancel {job}")
