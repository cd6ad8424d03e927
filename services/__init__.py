"""Pure decisions: no clock, no randomness and no I/O."""
