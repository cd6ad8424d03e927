"""Running an RQ application's jobs: a bridge submits them, and RQ's own code runs and records them on the nodes."""
