"""What an account may do in Redis, as the rules of `ACL SETUSER`. Redis enforces them, inside scripts too.

Commands are listed one by one, as a category would also grant whatever a later Redis adds to it. None of them lists
keys, or can move a value from one key to another that its user couldn't write.
"""

from hashlib import sha256
from typing import NamedTuple

from ...events.transport.keys import Keys, glob_escaped
from ..access.accounts import accounts_key, passwords_key

_SIGNING_IN = "auth hello ping client|setinfo client|setname"
_COMMANDS = f"""{_SIGNING_IN} info time multi exec discard watch unwatch script|load script|exists
    publish subscribe unsubscribe pubsub|channels pubsub|numsub
    exists type del unlink expire pexpire persist ttl pttl get mget getrange strlen set setex incr incrby
    hget hmget hgetall hvals hkeys hlen hexists hscan hset hsetnx hdel hincrby hincrbyfloat
    xadd xread xrange xrevrange xlen xtrim xdel
    zadd zrem zcard zcount zscore zrange zrevrange zrangebyscore zremrangebyscore zscan
    sadd srem scard smembers sismember spop
    lpush rpush lpop rpop blpop lmove blmove lrem lrange llen lpos lindex linsert ltrim"""
# Whoever may read a stream with these can also consume another reader's group, so they are for admins.
_CONSUMER_GROUPS = "xgroup xreadgroup xack xclaim xautoclaim xpending xinfo"
_OF_SENTINEL = f"{_SIGNING_IN} sentinel|masters sentinel|get-master-addr-by-name"

_PUBLIC_KEYS = "log", "views:*", "history", "history:*", "leader", "load", "incidents"


class Rights(NamedTuple):
    """All that decides one account's rules."""

    password: str
    admin: bool = False
    owns_rq: bool = False
    may_append: bool = True  # False while its inbox is over the limit.

    @property
    def password_rule(self) -> str:
        return "#" + sha256(self.password.encode()).hexdigest()


def server_rules(keys: Keys, user: str, rights: Rights) -> list[str]:
    """The rules in parentheses are *selectors*: each grants its commands on its own keys alone."""
    whose = "*" if rights.admin else glob_escaped(user)
    rules = ["reset", "on", rights.password_rule, *_allowing(_COMMANDS), *["+select"] * bool(keys.database)]
    rules += f"~{keys('user', whose, '*')}", f"&{keys.channel('user', whose, '*')}"
    rules += (f"%R~{key}" for key in (*map(keys, _PUBLIC_KEYS), accounts_key(keys)))
    # Naming a key to a script grants nothing, as each of the script's commands is checked too.
    rules += "(+eval +evalsha ~*)", f"(+xlen %R~{keys.inbox_of(None)}*)"
    rules.append(f"(+xinfo|groups +xpending %R~{keys.log})")  # For `status`. Neither moves a consumer group.
    if rights.may_append:  # With any other command, a user could make the inbox something that no XREAD can read.
        rules.append(f"(+xadd %W~{keys.inbox_of(glob_escaped(user))})")
    if rights.admin:
        rules += f"%R~{passwords_key(keys)}", f"({' '.join(_allowing(_CONSUMER_GROUPS))} ~{keys.log})"
    if rights.owns_rq:
        rules += "~rq:*", "&rq:*", f"&__keyspace@{keys.database}__:rq:*"
        rules.append("+client|info")  # An RQ worker asks for its own address. This tells of no other connection.
    return rules


def sentinel_rules(keys: Keys, user: str, rights: Rights) -> list[str]:
    """On a sentinel, an account may only ask where the primary is."""
    return ["reset", "on", rights.password_rule, *_allowing(_OF_SENTINEL)]


def _allowing(commands: str) -> list[str]:
    return ["+" + command for command in commands.split()]
