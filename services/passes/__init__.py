"""What a scheduling pass keeps while it runs: its output so far, what it has changed, and what is left to try."""
