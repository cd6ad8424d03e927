"""The scheduler process: the one writer of the log."""
