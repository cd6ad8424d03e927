"""Post the `workload.ended` of each job that fails to a webhook: `python notify_failures.py WEBHOOK`.

It reads the log as a consumer group, and needs nothing of cohortq but COHORTQ_URL, which must be an admin's. An event
is acknowledged only after its post, so none is missed, and one may be posted twice: its `seq` tells. Have it started
again whenever it exits.
"""

import json
import os
import sys
import urllib.request

import redis

LOG = f"cohortq:{{{os.environ.get('COHORTQ_CLUSTER', 'default')}}}:log"
GROUP = "notifier"


def notify(webhook: str) -> None:
    server = redis.Redis.from_url(os.environ["COHORTQ_URL"], protocol=2)
    try:
        server.xgroup_create(LOG, GROUP, "0")
    except redis.ResponseError as error:
        if "BUSYGROUP" not in str(error):  # That one means that an earlier run has made the group.
            raise
    wanted = "0"  # First what an earlier run was given and didn't acknowledge, and then what is new.
    while True:
        streams = server.xreadgroup(GROUP, "only", {LOG: wanted}, count=500, block=2000)
        if not (entries := streams[0][1] if streams else []):
            wanted = ">"
        for entry_id, fields in entries:
            event = json.loads(fields[b"event"]) if fields else {}  # Empty if it was lost, which `status` reports.
            if event.get("type") == "workload.ended" and event["outcome"] == "failed":
                post = urllib.request.Request(webhook, fields[b"event"], {"Content-Type": "application/json"})
                urllib.request.urlopen(post, timeout=30).close()
            server.xack(LOG, GROUP, entry_id)


if __name__ == "__main__":
    notify(*sys.argv[1:])
