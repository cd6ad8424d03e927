"""The process in which Python calls and actors run. It must start quickly, so it imports little."""
