import os
import pickle
import signal
import time

import pytest

from cohortq import ActorDied, Refused
from tests.harness import eventually, is_running


class Counter:
    def __init__(self, total=0):
        self.total = int(total)

    def add(self, amount):
        self.total += amount
        return self.total

    def pid(self):
        return os.getpid()

    def node(self):
        return os.environ["COHORTQ_NODE"]

    def crash(self):
        os._exit(3)

    def hang(self, path):
        path.touch()
        time.sleep(600)


def test_calls_run_in_order_and_an_exception_harms_no_other(client):
    counter = client.actor(Counter, total=10)
    before, wrong, after = [counter.add(1) for _ in range(3000)], counter.add("x"), counter.add(1)
    assert [call.result(60) for call in before] == list(range(11, 3011))
    assert isinstance(wrong.exception(60), TypeError)
    assert after.result(60) == 3011


def test_a_misspelt_method_is_refused_at_once(client):
    with pytest.raises(AttributeError, match="Did you mean 'add'"):
        client.actor(Counter).ad(1)


def test_a_failed_constructor_fails_every_call_with_its_traceback(client):
    counter = client.actor(Counter, "many")
    for _ in range(2):
        with pytest.raises(ActorDied, match="invalid literal") as caught:
            counter.add(1).result(60)
        assert "in __init__" in str(caught.value.__cause__.__cause__)


def test_a_crash_fails_only_the_running_call_until_no_restart_is_left(client):
    counter = client.options(restarts=1).actor(Counter)
    calls = [counter.add(5), counter.crash(), counter.add(1), counter.crash(), counter.add(1)]
    assert [type(call.exception(60)) if call.exception(60) else call.result() for call in calls] == [
        5,
        ActorDied,
        1,
        ActorDied,
        ActorDied,
    ]


def test_an_actor_that_was_killed_while_idle_fails_no_call(client):
    counter = client.actor(Counter)
    os.kill(counter.pid().result(60), signal.SIGKILL)
    assert counter.add(1).result(60) == 1


def test_killing_an_actor_fails_the_calls_of_every_client(connect, tmp_path):
    owner, other = connect(), connect()
    counter = owner.options(name="doomed").actor(Counter)
    pid, theirs = counter.pid().result(60), other.get_actor("doomed")
    calls = [counter.hang(tmp_path / "hung")]
    eventually((tmp_path / "hung").exists)
    calls.append(theirs.add(1))
    owner.kill(counter)
    for call in *calls, counter.add(1), theirs.add(1):
        assert isinstance(call.exception(60), ActorDied)
    assert str(counter.add(1).exception(60)).count("was cancelled") == 1
    eventually(lambda: not is_running(pid))
    other.kill(theirs)


def test_a_detached_actor_outlives_its_client_and_keeps_its_name(connect):
    with connect() as first:
        first.options(name="kept", detached=True).actor(Counter).add(1)
    second = connect()
    with pytest.raises(Refused, match="kept"):
        second.options(name="kept").actor(Counter)
    counter = second.get_actor("kept")
    assert counter.add(1).result(60) == 2
    os.kill(counter.pid().result(60), signal.SIGKILL)
    assert counter.add(1).result(60) == 1
    second.kill(counter)
    with pytest.raises(Refused, match="has ended"):
        second.get_actor("kept")


def test_a_handle_works_in_a_call_and_fails_once_its_owner_has_left(connect):
    owner = connect()
    counter = owner.actor(Counter)
    assert owner.submit(lambda handle: handle.add(2).result(60), counter).result(60) == 2
    pickled = pickle.dumps(counter)
    owner.shutdown()
    connect()
    assert isinstance(pickle.loads(pickled).add(1).exception(60), ActorDied)


def test_calls_that_a_lost_node_had_taken_fail_and_later_ones_run(make_cluster, connect, tmp_path):
    cluster = make_cluster(2, env={"COHORTQ_NODE_TIMEOUT": "2"})
    counter = connect(cluster).options(node="n1", soft=True).actor(Counter)
    taken = counter.hang(tmp_path / "hung")
    eventually((tmp_path / "hung").exists)
    cluster.nodes["n1"].kill()
    with pytest.raises(ActorDied, match="may have run"):
        taken.result(60)
    assert counter.node().result(60) == "n2"


@pytest.mark.parametrize("resources", [{"gpu": 1}, {"cpu": 1}])
def test_what_a_call_sent_is_delivered_before_it_ends(client, resources):
    def send_and_return(handle):
        for _ in range(200):
            handle.add(1)

    counter = client.actor(Counter)
    for done in range(1, 4):
        client.options(resources=resources).submit(send_and_return, counter).result(60)
        assert counter.add(0).result(60) == 200 * done
