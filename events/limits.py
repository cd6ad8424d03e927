"""The bounds on input. Whatever passes one is refused before it changes any state."""

MESSAGE_BYTES = 64 << 20
EVENTS_IN_MESSAGE = 100_000
NESTING = 64
NAME_LENGTH = 253
TEXT_LENGTH = 128 << 10  # What Linux allows one argument or environment variable.
ARRAY_TASKS = 10_000_000
BUNDLES = 10_000
RESOURCES_IN_BUNDLE = 64
GPUS_IN_BUNDLE = 1024
DEPENDENCIES = 10_000
CONSTRAINTS = 256
COHORT_DEPTH = 64
AMOUNT = 1 << 62
SMALLEST_MEMORY_BYTES = 1 << 20  # No process runs in less, so a smaller request has lost its unit.
DURATION_S = 100 * 365 * 86_400
