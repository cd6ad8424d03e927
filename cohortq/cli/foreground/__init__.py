"""Jobs and commands that run as if they were commands of this machine: `run` and `exec`."""
