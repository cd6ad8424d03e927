"""How the environments of command jobs are kept in Redis. Neither they nor their digests are ever in the log.

A job's inherited and given variables are stored apart, as the inherited ones go sooner. Its script, if it has one,
is a third part, and stays as long as the given ones. A sweep's jobs mostly have equal parts, so each distinct one is
stored once, under its digest, with a count of its uses. Version 0.1.0 stored a key for each job instead. Those are
still read and removed, and all that they hold counts as inherited.

All of this is among the keys of the jobs' owner, who can put anything in its place. So no command here fails on that.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from itertools import chain, zip_longest
from typing import get_args

import orjson
import redis

from ...events.errors import Refused
from ...events.transport.connection import Command, Link
from ...events.transport.keys import Keys
from ...events.values.scripts import parse_script
from ...events.workload_specs import EnvironmentPart, EnvironmentParts
from ...projections.state.cluster import Cluster

_JOBS_IN_COMMAND = 200  # Redis serves no one else while a command runs.
_PARTS: tuple[EnvironmentPart, ...] = get_args(EnvironmentPart)

_TEXT_OR_FALSE = """
local function text(...)
  local reply = redis.pcall(...)
  return type(reply) == 'string' and reply
end
"""

_READ = f"""{_TEXT_OR_FALSE}
local function body(field)
  local digest = text('HGET', KEYS[1], field)
  return digest and text('HGET', KEYS[2], digest)
end
return {{body(ARGV[1]) or text('GET', KEYS[3]), body(ARGV[2]), body(ARGV[3])}}
"""

# Its first write is a delete, after which even a full Redis lets it finish.
_REMOVE = f"""{_TEXT_OR_FALSE}
local digests, bodies, uses = KEYS[1], KEYS[2], KEYS[3]
redis.call('UNLINK', unpack(KEYS, 4))
for _, field in ipairs(ARGV) do
  local digest = text('HGET', digests, field)
  if digest then
    redis.call('HDEL', digests, field)
    local left = redis.pcall('HINCRBY', uses, digest, -1)
    if type(left) ~= 'number' or left <= 0 then
      redis.pcall('HDEL', uses, digest)
      redis.pcall('HDEL', bodies, digest)
    end
  end
end
"""


class Environments:
    """Those of one owner. Most methods return commands, for the caller to make part of its commit or transaction."""

    def __init__(self, keys: Keys) -> None:
        self._digests = keys.own("environments", "digests")  # A hash, by job and part.
        self._bodies = keys.own("environments", "bodies")  # A hash of JSON, by digest.
        self._uses = keys.own("environments", "uses")  # A hash of counts, by digest.
        self._old_prefix = keys.own("env", "")
        self._may_have_old = keys.owner is None

    def storing(self, by_job: Mapping[str, EnvironmentParts]) -> Iterator[Command]:
        """The commands that store the environments of new jobs. They count uses, so they must run exactly once.

        They are the only ones here that fail on a spoiled key, so run them with `pcall`.
        """
        digests: dict[bytes, bytes] = {}
        uses: Counter[bytes] = Counter()
        for job, parts in by_job.items():
            for part, variables in parts.items():
                body = orjson.dumps(variables)
                if body not in digests:
                    digests[body] = sha256(body).digest()
                    yield "HSETNX", self._bodies, digests[body], body
                uses[digests[body]] += 1
                yield "HSET", self._digests, f"{job}:{part}", digests[body]
        for digest, count in uses.items():
            yield "HINCRBY", self._uses, digest, count

    def reading(self, job: str) -> Command:
        """The command that fetches a job's environment. `parse_parts` takes its reply."""
        fields = (f"{job}:{part}" for part in _PARTS)
        return "EVAL", _READ, 3, self._digests, self._bodies, self._old_prefix + job, *fields

    def removing(self, jobs: Iterable[str], *, only_inherited: bool = False) -> Iterator[Command]:
        """The commands that remove these jobs' environments, in order. They are safe to repeat."""
        listed, parts = list(jobs), ("inherited",) if only_inherited else _PARTS
        for start in range(0, len(listed), _JOBS_IN_COMMAND):
            some = listed[start : start + _JOBS_IN_COMMAND]
            keys = self._digests, self._bodies, self._uses, *(self._old_prefix + job for job in some)
            yield "EVAL", _REMOVE, len(keys), *keys, *(f"{job}:{part}" for job in some for part in parts)

    def ended_jobs(self, link: Link, seq: int, unfinished: Container[str]) -> list[str]:
        """The jobs that have one stored and had ended by the event `seq`, oldest first. This is a full scan."""
        found: set[bytes] = set()
        with suppress(redis.ResponseError):
            found.update(field.partition(b":")[0] for field, _ in link.redis.hscan_iter(self._digests, count=5000))
        if self._may_have_old:
            found.update(key.rpartition(b":")[2] for key in link.redis.scan_iter(self._old_prefix + "*", 5000))
        ids = sorted(int(job) for job in found if job.isdigit() and len(job) < 20)
        return [str(job) for job in ids if job <= seq and str(job) not in unfinished]


def removing_all_ended(link: Link, cluster: Cluster) -> Iterator[Command]:
    """The commands that remove the environments of all jobs that have ended: the oldest of each owner in turn."""
    stores = [Environments(link.keys.of(owner)) for owner in [None, *(cluster.users if cluster.shared else ())]]
    by_owner = [each.removing(each.ended_jobs(link, cluster.seq, cluster.workloads)) for each in stores]
    return filter(None, chain.from_iterable(zip_longest(*by_owner)))


def parse_parts(reply: object) -> EnvironmentParts:
    """The parts that Redis still holds, as variables that a process can be given."""
    parts: EnvironmentParts = {}
    for part, body in zip(_PARTS, reply if isinstance(reply, list) else (), strict=False):
        with suppress(orjson.JSONDecodeError):
            if isinstance(body, bytes) and _is_environment(variables := orjson.loads(body)):
                parts[part] = variables
    return parts


def script_in(parts: EnvironmentParts) -> str | None:
    with suppress(KeyError, Refused):
        return parse_script(parts["script"]["text"])
    return None


def _is_environment(variables: object) -> bool:
    if not isinstance(variables, dict):
        return False
    try:
        names, values = "".join(variables), "".join(variables.values())
    except TypeError:
        return False
    return "" not in variables and "=" not in names and "\0" not in names + values
