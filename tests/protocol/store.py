"""As much of Redis as the protocol uses. It runs the real Lua, much faster than fakeredis does.

No run is long enough to meet a retention, so only the leader's lease expires.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cache
from math import inf

from lupa.lua51 import LuaRuntime, lua_type

from tests.protocol.virtual import EPOCH_S

_LUA = LuaRuntime(encoding=None)


@cache
def _compiled(script):
    return _LUA.eval(b"function(call, KEYS, ARGV) local redis = {call = call, pcall = call}\n%s\nend" % script)


def _from_lua(value):
    return list(map(_from_lua, value.values())) if lua_type(value) == "table" else value


def _bytes(word):
    return word if isinstance(word, bytes) else str(word).encode()


def _id(written, missing=0):
    if written in (b"-", b"+"):
        return (0, 0) if written == b"-" else (inf, inf)
    major, _, minor = written.partition(b"-")
    return int(major), int(minor) if minor.isdigit() else missing


class Stream:
    def __init__(self):
        self.ids, self.entries, self.last = [], [], (0, 0)
        self.readers = {}  # The conditions of blocked reads.

    def after(self, cursor, count):
        return self.entries[bisect_right(self.ids, _id(_bytes(cursor))) :][:count]

    def places(self, first, last):
        start = bisect_right(self.ids, _id(first[1:])) if first.startswith(b"(") else bisect_left(self.ids, _id(first))
        return slice(start, bisect_right(self.ids, _id(last, inf)))

    def drop(self, places):
        del self.ids[places], self.entries[places]


class Store:
    def __init__(self, timeline):
        self.streams = defaultdict(Stream)
        self.subscribers = defaultdict(dict)
        self.writers = {}  # The process that last set or appended to each key.
        self.on_publish = lambda publisher: None
        self._timeline = timeline
        self._strings = {}
        self._expiries = {}
        self._caller = None

    def stream(self, key):
        return self.streams[_bytes(key)]

    def execute(self, caller, name, *words):
        self._caller = caller
        return getattr(self, name.lower())(*map(_bytes, words))

    def eval(self, script, keys, *words):
        table, keys = _LUA.table_from, int(keys)
        return _from_lua(_compiled(script)(self._call_from_lua, table(words[:keys]), table(words[keys:])))

    def _call_from_lua(self, name, *words):
        reply = getattr(self, name.decode().lower())(*words)
        return _LUA.table_from(reply, recursive=True) if isinstance(reply, list) else False if reply is None else reply

    def get(self, key):
        return self._strings.get(key) if self._timeline.now < self._expiries.get(key, inf) else None

    def exists(self, key):
        return int(self.get(key) is not None)

    def set(self, key, value, unit=None, ttl=None):
        self._strings[key], self.writers[key] = value, self._caller
        self._expiries[key] = self._timeline.now + int(ttl) / 1000 if unit == b"PX" else inf

    def pexpire(self, key, ttl_ms):
        if found := self.exists(key):
            self._expiries[key] = self._timeline.now + int(ttl_ms) / 1000
        return found

    def delete(self, *keys):
        for key in keys:
            self._strings.pop(key, None)
            self.streams.pop(key, None)

    def xadd(self, key, written, *fields):
        if written == b"MAXLEN":
            _, written, *fields = fields
        stream = self.streams[key]
        now_ms = int((EPOCH_S + self._timeline.true_now) * 1000)
        major = max(now_ms, stream.last[0]) if written == b"*" else _id(written)[0]
        new = (major, stream.last[1] + 1 if written.endswith(b"*") and major == stream.last[0] else 0)
        assert new > stream.last, f"A script failed halfway: {key.decode()} is past the id {written.decode()}."
        stream.last, self.writers[key] = new, self._caller
        stream.ids.append(new)
        stream.entries.append([b"%d-%d" % new, list(fields)])
        for reader in stream.readers:
            reader.notify_all()

    def xrange(self, key, first, last, _=None, count=None):
        return self.streams[key].entries[self.streams[key].places(first, last)][: count and int(count)]

    def xrevrange(self, key, last, first, _, count):
        return self.xrange(key, first, last)[: -1 - int(count) : -1]

    def xtrim(self, key, _, oldest):
        self.streams[key].drop(slice(bisect_left(self.streams[key].ids, _id(oldest))))

    def xdel(self, key, entry):
        self.streams[key].drop(self.streams[key].places(entry, entry))

    def publish(self, channel, message):
        self.on_publish(self._caller)
        for subscription in self.subscribers[channel.decode()]:
            subscription.messages.append({"type": "message", "channel": channel, "data": message})

    def pubsub(self, _, *channels):
        return [word for channel in channels for word in (channel, len(self.subscribers[channel.decode()]))]

    def expire(self, *_):
        pass

    persist = expire
    hset = expire  # Only `status` and the supervisor read hashes.


setattr(Store, "del", Store.delete)
