"""Why a workload waits, or waited."""
