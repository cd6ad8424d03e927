"""Calls, actors and RQ jobs on a shared cluster, as real Unix users."""

import pickle
import sys
from textwrap import dedent

import pytest

from cohortq import Client
from cohortq.client import outbox
from cohortq.events.errors import Refused
from cohortq.workers.access.calls.storage import results_key
from tests.shared_lab import ADMINS


def python(user, source):
    return user.python("import os, cohortq\n" + dedent(source)).stdout.split()


def test_calls_and_actors_run_as_their_owner_and_their_values_lie_among_the_owners_keys(lab):
    source = """
        class Keeper:
            def whose(self, large):
                return os.getuid(), large

        def nested():
            with cohortq.Client() as inner:
                return inner.submit(os.getuid).result(60)

        with cohortq.Client() as client:
            uid, large = client.actor(Keeper).whose(client.submit(bytes, bytes(1 << 20))).result(60)
            print(uid, len(large), len(client.submit(bytes, bytes(1 << 20)).result(60)))
            print(client.submit(nested).result(60), *sorted(client.submit(os.getgroups).result(60)))
    """
    alice, megabyte = str(lab.alice.uid), str(1 << 20)
    assert python(lab.alice, source) == [alice, megabyte, megabyte, alice, alice, "62001"]
    assert not lab.admin_link().redis.keys("cohortq:{default}:python:*")


def test_a_result_is_an_input_for_its_owners_calls_alone(lab):
    source = """
        from cohortq.client import inputs

        with cohortq.Client() as client:
            print(client.submit(str.upper, client.submit(str, "own")).result(60))
            inputs.Needs._input = lambda *_: ("payload", 0)
            named = client.submit(str.upper, client.submit(str, "own"))
            print(type(named.exception(60)).__name__ if named.exception(60) else named.result())
    """
    link = lab.admin_link()
    link.redis.hset(results_key(link.keys.of("alice"), "payload"), 0, pickle.dumps("hers"))
    assert python(lab.alice, source) == ["OWN", "HERS"]
    assert python(lab.bob, source) == ["OWN", "CohortqError"]


def test_what_calls_and_actors_print_reaches_their_owner(lab):
    source = """
        import cohortq

        class Talker:
            async def say(self, text):
                print(text)

        with cohortq.Client() as client:
            client.submit(print, "call").result(60)
            client.actor(Talker).say("actor").result(60)
    """
    assert lab.alice.python(dedent(source)).stderr == "call\nactor\n"


def test_only_its_owner_and_admins_call_or_kill_an_actor(lab):
    python(lab.alice, "cohortq.Client().options(name='secrets', detached=True).actor(dict, key='value')")
    assert python(lab.carol, "print(cohortq.Client().get_actor('alice/secrets').get('key').result(60))") == ["value"]
    with Client(lab.bob.token()) as client, pytest.raises(Refused, match="Only its owner or an admin may call it"):
        client.get_actor("alice/secrets")
    python(lab.carol, "client = cohortq.Client(); client.kill(client.get_actor('alice/secrets'))")
    assert lab.alice.json("show", "secrets")["state"] == "cancelled"


@pytest.mark.parametrize("said", [b"\x01" + bytes(7) + b"\xc1", b"\xff" * 8])
def test_a_call_that_garbles_its_line_to_the_node_fails_alone(lab, said):
    source = f"""
        import time
        with cohortq.Client() as client:
            print("descriptor" in str(client.submit(lambda: (os.write(3, {said}), time.sleep(600))).exception(60)))
            print(client.submit(abs, -1).result(60))
    """
    assert python(lab.bob, source) == ["True", "1"]


def test_a_client_waits_while_redis_holds_too_much_for_its_unfinished_calls(lab, monkeypatch):
    monkeypatch.setattr(outbox, "STORED_BYTES", 50_000)
    monkeypatch.chdir(lab.folder)
    with Client(lab.root.token()) as client:
        first = client.submit(len, bytes(100_000))
        assert first.job
        second = client.submit(abs, -1)
        assert first.done() and second.result(60) == 1


def test_rq_is_one_users_and_its_jobs_run_as_that_user(lab):
    assert "rq_user" in lab.alice.refusal("worker", "rq")
    lab.apply(ADMINS + "rq_user: alice\n")
    assert "belong to alice" in lab.bob.refusal("worker", "rq")
    url = lab.alice.token()
    source = f"""
        import redis, rq
        queue = rq.Queue(connection=redis.Redis.from_url({url!r}))
        print(queue.enqueue("os.getuid").id, queue.enqueue("os.getenv", "COHORTQ_URL", "none").id)
    """
    jobs = python(lab.alice, source)
    assert "not supported" not in lab.alice("worker", "rq", "--burst").stderr
    source = f"""
        import redis, rq
        print(*(job.return_value() for job in rq.job.Job.fetch_many({jobs}, redis.Redis.from_url({url!r}))))
    """
    assert python(lab.alice, source) == [str(lab.alice.uid), "none"]
    assert "default" in lab.alice.execute(sys.executable, "-m", "rq.cli", "info", "--url", url).stdout
