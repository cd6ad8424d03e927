"""An RQ application that knows nothing of cohortq. Its jobs leave their marks in Redis."""

import asyncio
import ctypes
import os
import random
import signal
import subprocess
import threading
import time

from rq import Retry, get_current_job
from rq.job import Job

LEAKED = []


def mark(name, value=1):
    """Returns how many marks of this name there now are."""
    return get_current_job().connection.rpush(f"marks:{name}", value)


def add(a, b):
    return a + b


async def add_later(a, b):
    await asyncio.sleep(0)
    return a + b


def fail():
    raise ValueError("out of stock")


def flaky(name, failures):
    if mark(name) <= failures:
        fail()
    return "at last"


def ask_for_retry(name):
    return Retry(max=2) if mark(name) == 1 else "again"


def always_ask_for_retry():
    return Retry(max=1)


def wait_for(gate):
    """Marks that it has begun, and ends when the test opens the gate."""
    mark(gate, os.getpid())
    while not get_current_job().connection.exists(f"gate:{gate}"):
        time.sleep(0.02)
    return gate


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def leave(code):
    os._exit(code)


def hog_the_interpreter():
    mark("hog")
    ctypes.PyDLL(None).sleep(600)


def leak(megabytes):
    LEAKED.append(b"x" * (megabytes << 20))
    return len(LEAKED)


def make_a_mess():
    random.seed(7)
    os.environ["MESS"] = "1"
    os.chdir("/")
    LEAKED.append(1)
    threading.Thread(target=time.sleep, args=[600]).start()
    connection = get_current_job().connection.connection_pool.get_connection()
    connection.send_command("SUBSCRIBE", "anything")
    get_current_job().connection.connection_pool.release(connection)
    get_current_job().connection.connection_pool.get_connection().send_command("BLPOP", "nothing", 0)


def look_around():
    return random.random(), ("MESS" in os.environ, os.getcwd(), len(LEAKED), threading.active_count())


def leave_children(name, then):
    """Starts a child, one in a session of its own, and an orphan, and marks their ids."""
    children = [subprocess.Popen(["sleep", "600"], start_new_session=apart).pid for apart in (False, True)]
    orphan = subprocess.check_output("sleep 600 > /dev/null & echo $!", shell=True, start_new_session=True)
    mark(name, " ".join(map(str, [*children, int(orphan)])))
    {"return": int, "raise": fail, "crash": crash, "hang": lambda: time.sleep(600)}[then]()


def keep_result_for_ever():
    get_current_job().result_ttl = -1


def use_meta():
    job = get_current_job()
    job.meta["progress"] = job.meta["progress"] + 1
    job.save_meta()
    return job.id == os.environ["RQ_JOB_ID"], job.get_status().value


def sum_of_dependencies():
    return sum(job.return_value() for job in get_current_job().fetch_dependencies())


def unpicklable():
    return lambda: None


def surroundings():
    print("wrapping")
    return dict(os.environ), os.getpid()


def job_class():
    return type(get_current_job()).__name__


def on_success(job, connection, result):
    connection.rpush("marks:on_success", result)


def on_failure(job, connection, kind, error, traceback):
    connection.rpush("marks:on_failure", kind.__name__)


def on_stopped(job, connection):
    connection.rpush("marks:on_stopped", job.id)


def broken_callback(*_):
    raise KeyError("callback")


def handle_badly(job, *_):
    if job.id == "handler-raises":
        raise KeyError("handler")


def crash_once_recorded(job, connection, result):
    job.send_webhooks = lambda *_, **__: crash()


def handle(job, kind, error, traceback):
    job.connection.rpush("marks:handled", f"{job.id} {kind.__name__}")


class Order(Job):
    pass
