"""Which nodes and GPUs a workload can have."""
