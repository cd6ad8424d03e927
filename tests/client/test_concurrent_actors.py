"""Actors whose calls overlap, on an event loop or in threads."""

import asyncio
import atexit
import os
import threading
from functools import wraps

import pytest

from cohortq import ActorDied, Refused
from cohortq.workers.access.calls.storage import calls_key
from cohortq.workers.call_process.actors import has_async_methods
from tests.harness import eventually


class Signal:
    def __init__(self, farewell=None):
        self.sent, self.begun, self.pokes = asyncio.Event(), [], asyncio.Queue()
        self.task = asyncio.get_running_loop().create_task(self.answer_pokes())
        if farewell:
            atexit.register(farewell.touch)

    async def answer_pokes(self):
        while path := await self.pokes.get():
            await asyncio.sleep(0.01)
            path.touch()

    def poke(self, path):
        self.pokes.put_nowait(path)

    async def wait(self, name=None):
        self.begun.append(name)
        await self.sent.wait()
        return name

    async def send(self):
        self.sent.set()
        return self.begun

    async def fail(self):
        raise KeyError("no such thing")

    async def crash(self):
        os._exit(3)


class Meeting:
    def __init__(self, size):
        self.barrier = threading.Barrier(size)

    def meet(self):
        self.barrier.wait(60)
        return threading.get_ident()

    def echo(self, value):
        return value

    def crash(self):
        os._exit(3)


def fates(calls):
    return [type(call.exception(60)) if call.exception(60) else call.result() for call in calls]


def test_an_async_actors_calls_begin_in_order_and_overlap_on_a_loop_that_never_pauses(client, tmp_path):
    signal = client.actor(Signal, tmp_path / "exited")
    waits = [signal.wait(number) for number in range(900)]
    error = signal.fail().exception(60)
    assert isinstance(error, KeyError) and "call_process" not in str(error.__cause__)
    signal.poke(tmp_path / "poked").result(60)
    eventually((tmp_path / "poked").exists)
    assert signal.send().result(60) == fates(waits) == list(range(900))
    link = client._session.link
    eventually(lambda: not link.redis.xlen(calls_key(link.keys, signal._state.key)))
    client.kill(signal)
    eventually((tmp_path / "exited").exists)


def test_exactly_the_calls_that_had_begun_fail_with_an_async_actor(client):
    signal = client.options(max_concurrency=3).actor(Signal)
    calls = [signal.wait("a"), signal.fail(), signal.wait("b"), signal.crash(), signal.wait("c"), signal.send()]
    assert fates(calls) == [ActorDied, KeyError, ActorDied, ActorDied, "c", ["c"]]


def test_max_concurrency_gives_a_plain_actor_that_many_threads(client):
    meeting = client.options(max_concurrency=3).actor(Meeting, 3)
    assert len(set(fates([meeting.meet() for _ in range(12)]))) == 3
    calls = [meeting.meet(), meeting.echo(1), meeting.meet(), meeting.crash(), meeting.echo(2)]
    assert fates(calls) == [ActorDied, 1, ActorDied, ActorDied, 2]


def test_thousands_of_calls_can_wait_in_an_actor_that_a_function_made(client):
    class Gate:
        async def wait(self):
            await asyncio.sleep(600)

        async def count(self):
            return len(asyncio.all_tasks())

    gate = client.options(max_concurrency=10_000).actor(lambda: Gate())
    for _ in range(5000):
        gate.wait()
    assert gate.count().result(60) > 5000


def test_max_concurrency_is_a_positive_number_and_only_for_actors(client):
    with pytest.raises(Refused, match="max_concurrency"):
        client.options(max_concurrency=0)
    with pytest.raises(Refused, match="use max_workers"):
        client.options(max_concurrency=2).submit(abs, 1).result(60)


def test_an_inherited_or_decorated_async_method_makes_an_actor_async():
    class Decorated:
        @wraps(Signal.send)
        def send(self): ...

    assert has_async_methods(Decorated) and has_async_methods(type("Child", (Signal,), {}))
    assert not has_async_methods(Meeting) and not has_async_methods(dict)


def test_a_future_can_be_awaited_also_after_a_timeout(client):
    async def story():
        signal = client.actor(Signal)
        waiting = signal.wait("late")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(waiting, 0.01)
        assert await asyncio.gather(waiting, signal.send(), client.submit(abs, -1)) == ["late", ["late"], 1]
        with pytest.raises(KeyError):
            await signal.fail()

    asyncio.run(story())


def test_asyncio_wait_takes_futures(client):
    async def story():
        signal = client.actor(Signal)
        waiting, quick = signal.wait("late"), client.submit(abs, -1)
        assert await asyncio.wait([waiting, quick], return_when=asyncio.FIRST_COMPLETED) == ({quick}, {waiting})
        assert await asyncio.wait([waiting], timeout=0.01) == (set(), {waiting})
        assert not waiting._done_callbacks
        signal.send()
        assert await asyncio.wait([waiting, quick]) == ({waiting, quick}, set())

    asyncio.run(story())
