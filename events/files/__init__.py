"""Reading the files that people write: YAML and JSON, Kueue's manifests, and the short form of quotas."""
