"""Virtual time, and processes whose threads take turns in it.

A thread is a greenlet, which runs until it waits. So the workers' own loops run unchanged, in an order that only the
seed decides. `STAND_INS` takes the place of what they import to tell time, to wait and to draw ids.

Days of heartbeats would take too long to play, so time can be skipped. The log, Redis's ids and the jobs' processes go
by `true_now`, which counts what was skipped. The workers' own loops go by `now`, which doesn't, so none of them sees a
gap: a node that was heard before a skip was heard throughout, and one that was silent stayed so.
"""

import gc
import queue
import threading
from collections import deque
from concurrent.futures import Future
from heapq import heapify, heappop, heappush
from itertools import count
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

EPOCH_S = 1_000_000_000


class Timer:
    def __init__(self, process, callback, details):
        self.process, self.callback, self.details = process, callback, details

    def cancel(self):
        self.callback = None


class Timeline:
    running = None  # The process whose step it is.

    def __init__(self):
        self.now = self._skipped_s = 0.0
        self.processes = []
        self.numbers = count()
        self._timers = []

    @property
    def true_now(self):
        return self.now + self._skipped_s

    def skip(self, seconds, feels_it):
        """Move the true time on. Of all timers, only those of the process that `feels_it` come nearer."""
        self._skipped_s += seconds
        self._timers = [(at - seconds * (timer.process is feels_it), n, timer) for at, n, timer in self._timers]
        heapify(self._timers)

    def add(self, delay_s, timer):
        heappush(self._timers, (self.now + delay_s, next(self.numbers), timer))
        return timer

    def step(self):
        due_at, _, timer = heappop(self._timers)
        self.now, process = max(self.now, due_at), timer.process
        if timer.callback and process.alive:
            if process.overdue is None:
                Timeline.running = process
                timer.callback(*timer.details)
            else:
                process.overdue.append(timer)

    def close(self):
        for process in self.processes:
            process.kill()


class Process:
    """It is also as much of an event loop as a node needs."""

    def __init__(self, timeline, name):
        self.timeline, self.name = timeline, name
        self.alive = True
        self.overdue = None  # While it is paused, the timers that have come due.
        self._threads = []
        timeline.processes.append(self)

    def call_later(self, delay_s, callback, *details):
        return self.timeline.add(delay_s, Timer(self, callback, details))

    def time(self):
        return self.timeline.now

    def call_soon(self, callback, *details):
        return self.call_later(0, callback, *details)

    call_soon_threadsafe = call_soon
    create_future = Future

    def start_thread(self, target):
        self._threads.append(thread := greenlet(target, parent=_main()))
        self.call_soon(thread.switch)

    def pause(self):
        self.overdue = self.overdue or []

    def resume(self):
        overdue, self.overdue = self.overdue or [], None
        for timer in overdue:
            self.timeline.add(0, timer)

    def kill(self):
        """Its threads unwind, but can send nothing more."""
        self.alive, Timeline.running = False, self
        while self._threads:
            self._threads.pop().throw()


def _main():
    return getcurrent().parent or getcurrent()


def sleep(seconds):
    Condition().wait(seconds)


class Condition:
    def __init__(self):
        self._waiting = {}

    def wait(self, timeout_s=None):
        process, thread = Timeline.running, getcurrent()
        if not process.alive:
            raise GreenletExit
        self._waiting[thread] = process, None if timeout_s is None else process.call_later(timeout_s, thread.switch)
        try:
            thread.parent.switch()
        finally:
            self._waiting.pop(thread, None)

    def notify_all(self):
        waiting, self._waiting = self._waiting, {}
        for thread, (process, timeout) in waiting.items():
            # Whichever of the two timers comes first disarms the other.
            timer = timeout or Timer(process, thread.switch, ())
            timer.callback = _once(timer, thread.switch)
            process.timeline.add(0, timer)


def _once(timer, callback):
    def fire():
        timer.cancel()
        callback()

    return fire


class Thread:
    def __init__(self, target, **_):
        self._target = target

    def start(self):
        Timeline.running.start_thread(self._target)

    def join(self, timeout_s):
        """Only a process that is ending joins a thread."""


class Event:
    def __init__(self):
        self._set, self._changed = False, Condition()

    def set(self):
        self._set = True
        self._changed.notify_all()

    def is_set(self):
        return self._set

    def wait(self, timeout_s=None):
        if not self._set:
            self._changed.wait(timeout_s)
        return self._set


class Queue:
    def __init__(self):
        self._items, self._changed = deque(), Condition()

    def put(self, item):
        self._items.append(item)
        self._changed.notify_all()

    def qsize(self):
        return len(self._items)

    def get(self, timeout=None):
        if not self._items:
            self._changed.wait(timeout)
        if not self._items:
            raise queue.Empty
        return self._items.popleft()


def _true_now(clock=None):
    return EPOCH_S + Timeline.running.timeline.true_now


def _now():
    return EPOCH_S + Timeline.running.timeline.now


def _free_port(avoid):
    """Now and then there is none, so the node refuses to prepare."""
    return 29500 if next(Timeline.running.timeline.numbers) % 8 else None


def _leave_the_collector_alone(*_):
    pass


STAND_INS = {
    "time": SimpleNamespace(time=_true_now, monotonic=_now, clock_gettime=_true_now, CLOCK_MONOTONIC=None, sleep=sleep),
    "threading": SimpleNamespace(Thread=Thread, Event=Event, Lock=threading.Lock),
    "asyncio": SimpleNamespace(get_running_loop=lambda: Timeline.running),
    "gc": SimpleNamespace(**dict.fromkeys(dir(gc), _leave_the_collector_alone)),
    "SimpleQueue": Queue,
    "token_hex": lambda _: f"{Timeline.running.name}-{next(Timeline.running.timeline.numbers)}",
    "worker_name": lambda _: Timeline.running.name,
    "free_port": _free_port,
}
