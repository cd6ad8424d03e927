"""Run a command for each attempt of a queue's external jobs: `python external_worker.py QUEUE SECONDS COMMAND…`.

It renews each attempt's grant for SECONDS at a time. If it dies, its commands die with it, the grants run out, and
`retries` admits the jobs again. The command gets the job's id and its grant as JOB and GRANT. It needs Linux.
"""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from cohortq import Client, CohortqError


def run_attempt(client: Client, started: dict[str, Any], seconds: float, command: list[str]) -> None:
    attempt = {"workload": started["workload"], "grant": started["grant"]}

    def renew() -> float:
        """For how much longer the quota is certain to be ours. Raises `Refused` if it has been taken back."""
        asked_at = time.monotonic()
        client.publish({"type": "grant.renewed", "time": seconds, **attempt})
        return asked_at + 0.9 * seconds - time.monotonic()

    with suppress(CohortqError):  # The attempt is over, or no scheduler answers. Either way there is nothing to report.
        while (left_s := renew()) < seconds / 2:  # The event may be old, so this comes before any work.
            pass
        variables = os.environ | {"JOB": str(attempt["workload"]), "GRANT": str(attempt["grant"])}
        with subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command], env=variables) as work:
            try:
                while work.returncode is None:
                    watchdog = threading.Timer(left_s, work.kill)  # In case the next renewal gets no answer in time.
                    watchdog.start()
                    try:
                        work.wait(left_s / 3)
                    except subprocess.TimeoutExpired:
                        left_s = renew()
                    finally:
                        watchdog.cancel()
            finally:
                work.kill()
        client.publish({"type": "task.finished", "exit_code": work.returncode, **attempt})


def serve(queue: str, seconds: float, command: list[str]) -> None:
    starts = ["events", "-f", "--json", "--cursor", f"{queue}.cursor", "--queue", queue, "--type", "task.started"]
    with (
        Client() as client,
        subprocess.Popen([sys.executable, "-m", "cohortq", *starts], stdout=subprocess.PIPE) as log,
    ):
        for started in map(json.loads, log.stdout or ()):
            if "node" not in started:  # Work on a node is not ours to run.
                threading.Thread(target=run_attempt, args=(client, started, seconds, command), daemon=True).start()
    sys.exit(log.returncode)


if __name__ == "__main__":
    serve(sys.argv[1], float(sys.argv[2]), sys.argv[3:])
