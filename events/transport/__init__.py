"""Carrying events over Redis. This is the only part of `events` that does any I/O."""
