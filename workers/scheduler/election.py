"""Which scheduler leads.

The *term* is a random token that every commit checks, so at most one scheduler can write. The *lease* only says when
a standby may start a new term. A leader whose lease ran out still leads if none did.
"""

from secrets import token_hex

from ...events.transport.connection import Link

LEADER_TTL_S = 2.0

# Deleting first lets it run when Redis is full. See `commit`.
_CLAIM = """
if redis.call('EXISTS', KEYS[2]) == 1 and redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[2])
redis.call('SET', KEYS[1], ARGV[1])
redis.call('SET', KEYS[2], ARGV[2], 'PX', ARGV[3])
return 1
"""
_RENEW = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
if redis.call('PEXPIRE', KEYS[2], ARGV[3]) == 0 then redis.call('SET', KEYS[2], ARGV[2], 'PX', ARGV[3]) end
return 1
"""
_RESIGN = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('DEL', KEYS[1], KEYS[2])
"""


class Deposed(Exception):
    """Another scheduler leads, or Redis no longer holds the history that this one knows."""


class Term:
    """One scheduler's attempt to lead, under a token of its own."""

    def __init__(self, link: Link, scheduler: str) -> None:
        self.link = link
        self.scheduler = scheduler
        self.token = token_hex(16)
        self.key = link.keys("term")

    def claim(self) -> bool:
        """Start to lead, unless another scheduler holds the lease."""
        return self._run(_CLAIM)

    def renew(self) -> None:
        if not self._run(_RENEW):
            raise Deposed("another scheduler leads")

    def resign(self) -> None:
        """Let a standby take over at once."""
        self._run(_RESIGN)

    def _run(self, script: str) -> bool:
        keys = self.key, self.link.keys("leader")
        return bool(self.link.redis.eval(script, 2, *keys, self.token, self.scheduler, round(LEADER_TTL_S * 1000)))
