"""Playing a log again: to check its decisions, or to see what other quotas would have done."""
