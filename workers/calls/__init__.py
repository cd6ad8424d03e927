"""Python calls and actors. A child process imports this package, so it imports nothing itself."""
