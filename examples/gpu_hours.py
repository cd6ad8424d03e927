"""Bill GPU-hours to each queue. Each run reads only the events that the last one hasn't seen."""

from typing import Any

from cohortq import project


def bill(state: dict[str, Any], event: dict[str, Any]) -> None:
    """Work is billed from its admission until its processes have exited, so a preempted attempt counts too."""
    jobs, grants, hours = (state.setdefault(name, {}) for name in ("jobs", "grants", "hours"))
    match event:
        case {"type": "workload.submitted", "workload": job} if "group" not in event:  # A group pays for its work.
            if gpus := sum(bundle.get("gpu", 0) for bundle in event["bundles"]) / 1000:
                jobs[job] = gpus
        case {"type": "workload.ended", "workload": job}:
            jobs.pop(job, None)
        case {"type": "workload.admitted", "workload": job, "queue": queue} if job in jobs:
            ranks = len(event["spots"]) or 1
            grants[str(event["seq"])] = {"queue": queue, "gpus": jobs[job], "ranks": ranks, "since": event["time"]}
        case {"type": "task.finished" | "lease.returned" | "grant.ended", "grant": number} if str(number) in grants:
            grant = grants[str(number)]
            grant["ranks"] -= 1
            if "rank" not in event or not grant["ranks"]:
                used = grant["gpus"] * (event["time"] - grant["since"]) / 3600
                hours[grant["queue"]] = hours.get(grant["queue"], 0) + used
                del grants[str(number)]


if __name__ == "__main__":
    for queue, used in sorted(project(bill, "gpu-hours.json").get("hours", {}).items()):
        print(f"{queue}\t{used:.4f}")
