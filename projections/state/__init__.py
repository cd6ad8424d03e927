"""The state that the log adds up to. `cluster.Cluster` leads to all of it."""
