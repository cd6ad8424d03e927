#!/bin/sh
# Publish each line of stdin as an event, and print the scheduler's reply to it. The arguments are for redis-cli:
#
#   ./produce.sh -s /path/to/redis.sock < events.jsonl
#   ACCOUNT=ann ./produce.sh -u "$(cohortq token)" < events.jsonl    # With ann's token, on a shared cluster.
#
# Give each event a `key`. If this is killed, run it again: an event that was accepted is then not accepted twice.
set -eu

prefix="cohortq:{${COHORTQ_CLUSTER:-default}}"
inbox="$prefix:inbox${ACCOUNT:+:$ACCOUNT}"
sender="shell-$(od -An -N8 -tx8 /dev/urandom | tr -d ' ')"
mailbox="$prefix${ACCOUNT:+:user:$ACCOUNT}:mailbox:$sender"

while IFS= read -r event || [ -n "$event" ]; do
    redis-cli -e "$@" XADD "$inbox" '*' event "$event" sender "$sender" reply 1 >/dev/null
    reply=$(redis-cli -e "$@" --raw XREAD BLOCK 30000 STREAMS "$mailbox" 0 | tail -n 1)
    if [ -z "$reply" ]; then
        echo "No scheduler answered within 30 s. The event stays in the inbox." >&2
        exit 1
    fi
    redis-cli -e "$@" DEL "$mailbox" >/dev/null
    printf '%s\n' "$reply"
done
