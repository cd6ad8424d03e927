"""How the environments of command jobs are kept in Redis. Neither they nor their digests are ever in the log.

A sweep's jobs mostly have equal environments, so each distinct one is stored once, under its digest, with a count of
the jobs that use it. Version 0.1.0 stored a key for each job instead, and those are still read and removed.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from hashlib import sha256
from itertools import chain

import orjson

from ...events.transport.connection import Command, Link
from ...events.transport.keys import Keys

_JOBS_IN_COMMAND = 200  # Redis serves no one else while a command runs.

_READ = """
local digest = redis.call('HGET', KEYS[1], ARGV[1])
if digest then return redis.call('HGET', KEYS[2], digest) end
return redis.call('GET', KEYS[3])
"""

# Its first write is a delete, after which even a full Redis lets it finish.
_REMOVE = """
local digests, bodies, uses = KEYS[1], KEYS[2], KEYS[3]
redis.call('UNLINK', unpack(KEYS, 4))
for _, job in ipairs(ARGV) do
  local digest = redis.call('HGET', digests, job)
  if digest then
    redis.call('HDEL', digests, job)
    if redis.call('HINCRBY', uses, digest, -1) <= 0 then
      redis.call('HDEL', uses, digest)
      redis.call('HDEL', bodies, digest)
    end
  end
end
"""


class Environments:
    """Most methods return commands, so that the caller can make them part of its own commit or transaction."""

    def __init__(self, keys: Keys) -> None:
        self._digests = keys("environments", "digests")  # A hash, by job.
        self._bodies = keys("environments", "bodies")  # A hash of JSON, by digest.
        self._uses = keys("environments", "uses")  # A hash of counts, by digest.
        self._old_prefix = keys("env", "")

    def storing(self, by_job: Mapping[str, Mapping[str, str]]) -> Iterator[Command]:
        """The commands that store the environments of new jobs. They count uses, so they must run exactly once."""
        digests: dict[bytes, bytes] = {}
        uses: Counter[bytes] = Counter()
        for job, environment in by_job.items():
            body = orjson.dumps(environment)
            if body not in digests:
                digests[body] = sha256(body).digest()
                yield "HSETNX", self._bodies, digests[body], body
            uses[digests[body]] += 1
            yield "HSET", self._digests, job, digests[body]
        for digest, count in uses.items():
            yield "HINCRBY", self._uses, digest, count

    def reading(self, job: str) -> Command:
        """The command that fetches a job's environment. `parse_environment` takes its reply."""
        return "EVAL", _READ, 3, self._digests, self._bodies, self._old_prefix + job, job

    def removing(self, jobs: Iterable[str]) -> Iterator[Command]:
        """The commands that remove these jobs' environments, in order. They are safe to repeat."""
        listed = list(jobs)
        for start in range(0, len(listed), _JOBS_IN_COMMAND):
            some = listed[start : start + _JOBS_IN_COMMAND]
            keys = self._digests, self._bodies, self._uses, *(self._old_prefix + job for job in some)
            yield "EVAL", _REMOVE, len(keys), *keys, *some

    def ended_jobs(self, link: Link, seq: int, unfinished: Container[str]) -> list[str]:
        """The jobs that have one stored and had ended by the event `seq`, oldest first. This is a full scan."""
        jobs = chain(
            (job.decode() for job, _ in link.redis.hscan_iter(self._digests, count=5000)),
            (key.decode().removeprefix(self._old_prefix) for key in link.redis.scan_iter(self._old_prefix + "*", 5000)),
        )
        return sorted({job for job in jobs if int(job) <= seq and job not in unfinished}, key=int)


def parse_environment(reply: object) -> dict[str, str] | None:
    """None if Redis no longer holds it."""
    environment: dict[str, str] | None = orjson.loads(reply) if isinstance(reply, bytes) else None
    return environment
