"""The projector process: it keeps the views, the snapshots and the archive."""
