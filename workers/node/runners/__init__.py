"""How each kind of work runs on a node."""
