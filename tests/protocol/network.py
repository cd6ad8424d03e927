"""One process's way to the store, with redis-py's methods. Requests and replies can be slow, late or lost."""

from collections import deque

import redis
from greenlet import getcurrent

from cohortq.events.transport.connection import Link
from tests.protocol.virtual import Condition, sleep

NOTICES_A_DROP_S = 0.6  # As in a real cluster, this is three tenths of the node timeout.
_INFO = {"redis_version": "8.0.0", "aof_enabled": 1, "maxmemory_policy": "noeviction", "maxmemory": 0, "used_memory": 0}


def _with_fields(entries):
    return [(entry, dict(zip(fields[::2], fields[1::2], strict=True))) for entry, fields in entries]


class Connection:
    def __init__(self, world, process):
        self.cut = False
        self.before_commit = None  # Called once, when a pass has been decided and not yet sent.
        self.connection_pool = self
        self._threads, self._dropped = set(), set()  # Each thread has a connection of its own.
        self._world, self._process, self.store = world, process, world.store

    def drop(self):
        """As a NAT does: the open connections go silent with no reset, and new ones work."""
        self._dropped = set(self._threads)

    def round_trip(self, request):
        world, random = self._world, self._world.random
        self._travel()
        if random.random() < world.loss:
            if random.random() < 0.5:
                request()
                raise redis.ConnectionError("The reply was lost.")
            world.outside.call_later(random.uniform(0, 4), request)
            raise redis.TimeoutError("The request is late, and may be overtaken by its repeat.")
        reply = request()
        self._travel()
        return reply

    def _travel(self):
        random = self._world.random
        if random.random() < self._world.lag or not self._process.alive:
            sleep(random.choice([0.001, 0.001, 0.02, 0.02, 0.3]))
        self._threads.add(thread := getcurrent())
        if thread in self._dropped:
            self._dropped.remove(thread)
            sleep(NOTICES_A_DROP_S)
            raise redis.TimeoutError("The connection is silent.")
        if self.cut:
            sleep(random.choice([0.1, 0.5, 3]))
            raise redis.ConnectionError("Redis is out of reach.")

    def execute_command(self, *command):
        return self.round_trip(lambda: self.store.execute(self._process, *command))

    def eval(self, *words):
        return self.execute_command("EVAL", *words)

    def exchange(self, commands):
        match commands:
            case [("XREAD", "COUNT", count, "BLOCK", block, "STREAMS", *words), *rest]:
                return [self._xread(words, count, block), *(self.exchange(rest) if rest else ())]
            case [("XREAD", "COUNT", count, "STREAMS", *words)]:
                return [self._xread(words, count, 0)]
            case [("EVAL", _, keys, *words)] if self.before_commit and self._world.keys.log in words[:keys]:
                fault, self.before_commit = self.before_commit, None
                fault()
                sleep(0)
        return self.round_trip(lambda: [self.store.execute(self._process, *each) for each in commands])

    def _xread(self, words, count, block):
        cursors = dict(zip(words, words[len(words) // 2 :], strict=False))

        def read():
            found = ((key.encode(), self.store.stream(key).after(cursor, count)) for key, cursor in cursors.items())
            return [(key, entries) for key, entries in found if entries]

        if (reply := self.round_trip(read)) or not block:
            return reply
        appended, streams = Condition(), list(map(self.store.stream, cursors))
        for stream in streams:
            stream.readers[appended] = None
        if not read():
            appended.wait(block / 1000)
        for stream in streams:
            del stream.readers[appended]
        return self.round_trip(read)

    def xrange(self, key, min, max="+", count=None):
        return _with_fields(self.execute_command("XRANGE", key, min, max)[:count])

    def xrevrange(self, key, count):
        return _with_fields(self.execute_command("XREVRANGE", key, "+", "-", "COUNT", count))

    def delete(self, *keys):
        self.execute_command("DEL", *keys)

    def pubsub(self):
        return Subscription(self)

    def pubsub_numsub(self, channel):
        return self.round_trip(lambda: [(channel, len(self.store.subscribers[channel]))])

    def hmget(self, key, names):
        """There is no projector, so the catalog of snapshots is empty."""
        return [None] * len(names)

    def zrange(self, *_):
        return []

    def info(self):
        return _INFO

    def config_get(self, name):
        return {}

    def disconnect(self, inuse_connections):
        pass


class SimulatedLink(Link):
    def exchange(self, commands, silence_s=None):
        return self.redis.exchange(commands)


class Subscription:
    def __init__(self, connection):
        self.messages, self.channels = deque(), {}
        self._connection = connection

    def subscribe(self, channel):
        self._connection.round_trip(lambda: self.messages.append({"type": "subscribe"}))
        self.channels[channel.encode()] = self._connection.store.subscribers[channel]
        self.channels[channel.encode()][self] = None

    def unsubscribe(self, channel):
        self._connection.round_trip(lambda: self.messages.append({"type": "unsubscribe"}))
        del self.channels.pop(channel.encode())[self]

    def ping(self):
        self._connection.round_trip(lambda: self.messages.append({"type": "pong"}))

    def get_message(self, timeout):
        return self.messages.popleft() if self.messages else None

    def close(self):
        for peers in self.channels.values():
            del peers[self]
