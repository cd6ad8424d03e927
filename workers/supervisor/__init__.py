"""The supervisor process: it runs a local cluster's server and workers."""
