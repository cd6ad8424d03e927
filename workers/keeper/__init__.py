"""The process that keeps one user's large values on a node. It runs as that user, so the worker touches none."""
