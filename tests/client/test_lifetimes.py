import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing

import pytest

from cohortq import Client, Refused, Unreachable
from cohortq.client.outbox import Outbox
from cohortq.client.requests import PlainRequest
from tests.harness import eventually

HOLDER = """
    import sys, time
    from cohortq import Client

    class Idle:
        def ping(self):
            return "pong"

    client = Client()
    group, actor, call = client.group([{"cpu": 1}]), client.actor(Idle), client.submit(time.sleep, 600)
    assert actor.ping().result() == "pong"
    print(group.id, actor._state.id, call.job, flush=True)
    sys.stdin.read()
"""


def start_script(cluster, folder, text):
    (folder / "script.py").write_text(textwrap.dedent(text))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, env=cluster.cli.env, text=True, **pipes)


def test_a_scripts_functions_and_classes_run_as_they_were_when_submitted(shared_cluster, tmp_path):
    script = """
        from dataclasses import dataclass
        from cohortq import Client

        @dataclass
        class Point:
            x: int

        def scaled(x):
            return x * factor

        with Client() as client:
            calls = []
            for factor in 1, 2, 3:
                calls.append(client.submit(scaled, 10))
            point = client.submit(Point, 4)
        print([call.result() for call in calls], point.result() == Point(4))
    """
    assert start_script(shared_cluster, tmp_path, script).communicate(timeout=60) == ("[10, 20, 30] True\n", "")


def test_work_ends_with_a_client_that_was_killed(shared_cluster, tmp_path):
    script = start_script(shared_cluster, tmp_path, HOLDER)
    jobs = script.stdout.readline().split()
    script.kill()
    assert script.communicate(timeout=60) == ("", "")
    assert [shared_cluster.outcome(job) for job in jobs] == ["cancelled"] * 3


SAVER = """
    import pathlib, sys, time
    from cohortq import Client

    def save():
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
        pathlib.Path("saved").touch()

    client = Client()
    print(client.submit(save).job, flush=True)
"""


@pytest.mark.parametrize("ending", ["", "client.shutdown(wait=False)", "with client: sys.exit()"])
def test_a_script_that_ends_waits_for_its_calls(shared_cluster, tmp_path, ending):
    script = start_script(shared_cluster, tmp_path, f"{SAVER}    {ending}")
    assert script.stdout.readline()
    (tmp_path / "go").touch()
    assert script.communicate(timeout=60) == ("", "")
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "time.sleep(600)",
        "with client: time.sleep(600)",
        "client.shutdown()",
        "try: time.sleep(600)\n    finally: client.shutdown(cancel_futures=True)",
    ],
)
def test_ctrl_c_ends_a_scripts_running_calls(shared_cluster, tmp_path, ending):
    script = start_script(shared_cluster, tmp_path, f"{SAVER}    {ending}")
    job = script.stdout.readline().strip()
    eventually(lambda: shared_cluster.cli.json("show", job)["state"] == "running")
    script.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in script.communicate(timeout=60)[1]
    assert shared_cluster.outcome(job) == "cancelled"


def test_closing_a_client_that_found_an_actor_by_name_prints_nothing(client, shared_cluster, tmp_path):
    client.options(name="found").actor(list)
    script = """
        import threading
        from cohortq import Client

        for _ in range(3):
            with Client() as client:
                client.get_actor("found").append(1).result()
        for thread in threading.enumerate():
            if thread.name.startswith("cohortq"):
                thread.join()
    """
    assert start_script(shared_cluster, tmp_path, script).communicate(timeout=60) == ("", "")


def test_shutting_down_a_view_waits_for_its_own_calls_only(client):
    other = client.submit(time.sleep, 600)
    with client.options(priority=1) as view:
        call = view.submit(abs, -1)
    assert call.result(0) == 1 and not other.done()
    assert client.submit(abs, -2).result(60) == 2


def test_payloads_and_results_leave_redis_once_read(client, shared_cluster):
    server, ours = shared_cluster.link.redis, f"*{client._session.id}*"
    assert list(client.map(abs, range(100))) == list(range(100))
    mailbox = shared_cluster.link.keys.mailbox(client._session.id)
    eventually(lambda: not server.keys("*payload" + ours) and not server.xlen(mailbox))
    assert all(server.ttl(key) > 0 for key in server.keys(ours))
    client.shutdown()
    assert not server.keys(ours)


def test_an_actors_stream_is_not_left_behind_by_a_node_that_made_it_again(client, shared_cluster):
    server, text = shared_cluster.link.redis, client.actor(str, "a")
    assert text.upper().result(60) == "A"
    [stream] = server.keys(f"*python:calls:{client._session.id}*")
    eventually(lambda: not server.xlen(stream))
    server.delete(stream)  # As its client does, which may hear of its end before the node.
    eventually(lambda: server.exists(stream))
    text._state.has_keys = False  # So the client doesn't delete it a second time.
    shared_cluster.cli("cancel", text._state.id)
    eventually(lambda: not server.exists(stream))


def test_calls_and_actors_ride_out_a_restart_of_redis(server, cluster, connect):
    client = connect(cluster)
    seen = client.actor(list)
    seen.append(-1).result(60)
    calls = [client.submit(abs, -n) for n in range(500)]
    appends = [seen.append(n) for n in range(500)]
    server.kill()
    calls += [client.submit(abs, -n) for n in range(500, 600)]
    appends += [seen.append(n) for n in range(500, 600)]
    server.start()
    assert [call.result(60) for call in calls] == list(range(600))
    assert seen.copy().result(60) == list(range(-1, 600))
    assert not any(call.exception(60) for call in appends)


def test_work_that_a_failover_lost_fails_and_does_not_hang(make_server):
    server = make_server(appendonly="no", save="")
    client = Client(server.url)
    kept = client.submit(abs, 1)
    eventually(lambda: server.link.redis.xlen(server.link.keys.inbox) == 1)
    server.link.redis.save()
    lost = client.submit(abs, 2)
    eventually(lambda: server.link.redis.xlen(server.link.keys.inbox) == 2)
    client.submit(abs, 3)  # Is sent only once the write before it was acknowledged.
    eventually(lambda: server.link.redis.xlen(server.link.keys.inbox) == 3)
    server.restart()
    with pytest.raises(Refused, match="lost the request"):
        lost.result(60)
    assert not kept.done()
    client._session.close()


def test_a_lost_call_fails_however_many_writes_followed_it(make_server):
    server = make_server(appendonly="no", save="")
    client = Client(server.url)
    calls = []
    for count in range(1, 400):
        calls.append(client.submit(abs, count))
        eventually(lambda count=count: server.link.redis.xlen(server.link.keys.inbox) == count)
    server.restart()
    assert isinstance(calls[0].exception(60), Refused)
    client._session.close()


def test_a_call_whose_acceptance_a_failover_lost_gets_its_outcome_under_its_new_id(make_server, make_cluster, connect):
    server = make_server(appendonly="no", save="")
    cluster = make_cluster(url=server.url, nodes=0, schedulers=0, projector=False)
    call = connect(cluster).submit(int, "x")
    eventually(lambda: server.link.redis.xlen(server.link.keys.inbox))
    server.link.redis.save()
    scheduler = cluster.start_scheduler()
    first_id = call.job
    scheduler.kill()
    server.restart()
    # The id is that of the event, so one more event ahead of it gives another.
    inbox, redis = server.link.keys.inbox, server.link.redis
    [(entry, fields)] = redis.xrange(inbox)
    redis.pipeline().xdel(inbox, entry).xadd(inbox, {"event": "{}"}).xadd(inbox, fields).execute()
    cluster.start()
    assert isinstance(call.exception(60), ValueError)
    assert call.job != first_id


def test_a_full_redis_refuses_calls_and_takes_them_again_once_it_has_room(server, cluster, connect):
    client = connect(cluster)
    server.link.redis.config_set("maxmemory", 1)
    with pytest.raises(Refused, match="out of memory"):
        client.submit(abs, 1).result(60)
    server.link.redis.config_set("maxmemory", 0)
    assert client.submit(abs, 1).result(60) == 1


def test_a_denied_request_names_the_right_that_it_lacks(server):
    server.link.call("ACL", "SETUSER", "default", "-set")
    with closing(Outbox(server.link)) as outbox:
        with outbox.lock:
            outbox.post(request := PlainRequest({"type": "client.left", "client": "someone"}))
        assert "Add +set to the user's ACL" in request.answer.wait(60)["error"]


def test_a_server_out_of_reach_is_reported_at_once(tmp_path):
    with pytest.raises(Unreachable, match="out of reach"):
        Client(f"unix://{tmp_path}/none")
