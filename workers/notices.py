"""What workers tell their operator."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("cohortq").setLevel(logging.INFO)
