"""A guard: a small process that runs one child at a time, stores its output, and leaves none of its descendants behind.

Each task's process is a guard's child. A guard must start quickly, so this package is loaded by itself, and imports
only its own modules and a little of the standard library. It loads them all at its start, as an upgrade may replace
the files while it runs.
"""
