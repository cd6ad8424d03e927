"""Slurm's language: its options, directives, variables and output fields, in terms of cohortq's events and records.

Nothing here reaches a cluster. The programs that do, such as `sbatch`, are in `cohortq.cli.slurm`.
"""

PROGRAMS = ("sbatch", "srun", "squeue", "sacct", "scancel", "sinfo", "scontrol")
SLURM_VERSION = "22.05.8"  # The one that this layer is compared with.
INVALID_JOB = "Invalid job id specified"
