"""Slurm's programs, each a module with a `main`. `cohortq slurm DIR` writes the scripts that start them."""
