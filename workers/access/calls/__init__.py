"""The forms in which Python calls and their results travel between clients, nodes and call processes."""
