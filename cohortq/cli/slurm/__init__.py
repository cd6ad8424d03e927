"""Slurm's programs, each a function in a module of its name. `cohortq slurm DIR` writes the scripts that start them."""
