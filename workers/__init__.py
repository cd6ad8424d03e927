"""The processes: thin loops that read, call the core and write."""
