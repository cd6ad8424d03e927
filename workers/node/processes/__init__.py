"""Starting a job's processes, measuring them, and leaving none behind."""
