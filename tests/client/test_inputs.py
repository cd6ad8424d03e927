"""Futures as arguments, and in the option `after`."""

import os
import pickle
import time
from concurrent.futures import CancelledError, wait
from dataclasses import dataclass
from functools import partial
from operator import add

import pytest

from cohortq import ActorDied
from cohortq.client.single_results import MethodFuture
from cohortq.workers.access.calls.from_users import read_actor_call
from cohortq.workers.access.calls.inputs import KEEP_RESULT
from cohortq.workers.access.calls.storage import calls_key
from tests.harness import eventually


@dataclass
class Point:
    x: int


class OnlyNodesLoadIt:
    def __reduce__(self):
        return load_on_a_node, ()


def load_on_a_node():
    return os.environ["COHORTQ_NODE"]


class Tally:
    def __init__(self, first=0):
        self.seen = [first]

    def note(self, value):
        self.seen.append(value)
        return self.seen

    def crash(self):
        os._exit(1)

    def once_there(self, path, value):
        return once_there(path, value)

    def fail_once_there(self, path):
        raise KeyError(once_there(path, "late"))


def once_there(path, value):
    while not path.exists():
        time.sleep(0.005)
    return value


def fail_at(limit, n):
    if n == limit:
        raise KeyError(n)
    return n + 1


def fail_once(n):
    if os.environ["COHORTQ_ATTEMPT"] == "1" and n == 5:
        os._exit(1)
    if os.environ["COHORTQ_ATTEMPT"] == "1" and n == 3:
        raise OSError
    return n + 1


def chain(client, length, function, *args):
    calls = [client.submit(function, *args, 0)]
    while len(calls) < length:
        calls.append(client.submit(function, *args, calls[-1]))
    return calls


def test_a_future_stands_for_its_result_anywhere_among_the_arguments(client):
    two, point = client.submit(add, 1, 1), client.submit(Point, 3)
    found = client.submit(lambda a, *, b: (a, b), two, b={"in": [two, point], "object": Point(two)})
    assert found.result(60) == (2, {"in": [2, Point(3)], "object": Point(2)})
    assert list(client.map(add, [two, 5], [two, two])) == [4, 7]

    point.result().x = 9  # A future that is done stands for what its call returned.
    assert client.submit(lambda p: (type(p) is Point, p.x), point).result(60) == (True, 3)
    with pytest.raises(pickle.PicklingError, match="only be among the arguments"):
        client.submit(lambda: two.result())


def test_a_call_waits_in_the_cluster_for_a_value_that_the_client_need_not_load(client, shared_cluster, tmp_path):
    first = client.submit(lambda: once_there(tmp_path / "go", OnlyNodesLoadIt()))
    eventually(first.running)
    second = client.submit(str.upper, first)
    third = client.options(after=[second, first.job]).submit(abs, -3)
    assert f"job {first.job}" in shared_cluster.cli("why", f"{second.job}[{second.index}]").stdout
    assert f"job {second.job}" in shared_cluster.cli("why", third.job).stdout

    (tmp_path / "go").touch()
    assert (second.result(60), third.result(60)) in [("N1", 3), ("N2", 3)]
    assert isinstance(first.exception(), pickle.UnpicklingError)


def test_a_chain_is_leased_whole_and_its_results_are_then_deleted(client, shared_cluster):
    before = max(event["seq"] for event in client.events())
    assert chain(client, 500, add, 1)[-1].result(60) == 500
    assert sum(event["type"] == "workload.admitted" for event in client.events(after=before)) < 100
    eventually(lambda: not client._session.link.redis.keys(f"*results:{client._session.id}*"))


def test_a_result_of_some_size_reaches_the_client_and_later_calls_from_one_copy(client, tmp_path):
    needed = client.submit(lambda: once_there(tmp_path / "go", bytes(50_000)))
    early, unneeded = client.submit(len, needed), client.submit(bytes, 60_000)
    assert len(unneeded.result(60)) == client.submit(len, unneeded).result(60) == 60_000
    (tmp_path / "go").touch()
    assert len(needed.result(60)) == early.result(60) == 50_000


def test_a_chain_outlasts_its_node_and_its_scheduler(make_cluster, connect, tmp_path):
    cluster = make_cluster(1, "cpu=1")
    client = connect(cluster)
    first = client.submit(add, 1, 1)
    stuck = client.submit(once_there, tmp_path / "go", client.submit(add, first, 1))
    last = client.submit(add, client.submit(add, stuck, 1), first)
    eventually(stuck.running)

    for worker in cluster.schedulers[0], cluster.nodes["n1"]:
        worker.kill()
        worker.wait()
    cluster.start_scheduler()
    cluster.start_node("n1", "cpu=1")
    (tmp_path / "go").touch()
    assert last.result(60) == 6


def test_a_tree_with_alternating_options_ends_with_the_right_value(client):
    views, level = [client, client.options(priority=1)], [client.submit(abs, -n) for n in range(128)]
    while len(level) > 1:
        level = [views[n // 2 % 2].submit(add, level[n], level[n + 1]) for n in range(0, len(level), 2)]
    assert level[0].result(60) == sum(range(128))


def test_the_original_exception_flows_on(client):
    calls = chain(client, 100, fail_at, 40)
    assert [call.result(60) for call in calls[:40]] == list(range(1, 41))
    later = [client.options(after=calls[-1]).submit(abs, 1), client.actor(Tally).note(calls[-1])]
    assert {repr(call.exception(60)) for call in [*calls[40:], *later]} == {"KeyError(40)"}
    assert "fail_at" in str(client.submit(abs, calls[-1]).exception(60).__cause__)
    died = client.actor(Tally, calls[-1]).note(1).exception(60)
    assert isinstance(died, ActorDied) and isinstance(died.__cause__, KeyError)


def test_a_chain_goes_on_through_a_retry_and_a_lost_process(client):
    assert chain(client.options(retries=1), 10, fail_once)[-1].result(60) == 10


def test_a_cancellation_flows_on_and_spares_the_rest(client, tmp_path):
    first = client.submit(once_there, tmp_path / "go", 1)
    second, other = client.submit(add, first, 1), client.submit(add, first, 10)
    third = client.submit(add, second, 1)
    assert second.cancel()
    with pytest.raises(CancelledError):
        third.result(60)
    assert third.cancelled()
    (tmp_path / "go").touch()
    assert other.result(60) == 11

    endless = client.submit(time.sleep, 600)
    eventually(endless.running)
    after = client.submit(abs, endless)
    client.kill(endless)
    assert wait([after], 60).done and after.cancelled()


def test_actors_take_futures_and_keep_the_order_of_their_calls(client, connect, tmp_path):
    slow = client.submit(once_there, tmp_path / "go", "slow")
    tally, source = client.actor(Tally, client.submit(add, 1, 1)), client.actor(Tally)
    answer = source.once_there(tmp_path / "go", "answer")
    tally.note(slow), tally.note("plain"), tally.note(value=answer)
    seen = tally.note(connect().submit(str, "of another client"))
    length, dropped = client.submit(add, client.submit(len, seen), 0), client.submit(len, seen)
    assert client.submit(abs, -1).result(60) == 1  # What waits holds nothing else back.
    assert dropped.cancel()

    (tmp_path / "go").touch()
    assert seen.result(60) == [2, "slow", "plain", "answer", "of another client"]
    assert length.result(60) == 5


def test_a_call_to_an_actor_waits_on_its_node_and_holds_back_no_other_client(client, connect, shared_cluster, tmp_path):
    tally = client.options(name="tally").actor(Tally)
    slow = client.submit(once_there, tmp_path / "go", "slow")
    tally.note(slow)
    seen = tally.note("behind")
    eventually(lambda: f"waits for job {slow.job}" in shared_cluster.cli("why", "tally").stdout)

    other = connect().get_actor("tally")
    assert other.note("other").result(60) == [0, "other"]
    assert isinstance(other.crash().exception(60), ActorDied)  # The calls that wait go to the new instance.
    (tmp_path / "go").touch()
    assert seen.result(60) == [0, "slow", "behind"]

    redis = client._session.link.redis
    eventually(lambda: not redis.keys(f"*results:{client._session.id}*"))
    eventually(lambda: not any(map(redis.xlen, redis.keys(f"*calls:{client._session.id}*"))))


def test_a_call_to_an_actor_gets_its_input_with_no_word_from_its_client(client, tmp_path):
    tally = client.actor(Tally)
    seen = tally.note(client.submit(once_there, tmp_path / "go", bytes(50_000)))
    tally._state._send_last_word = lambda *_: None
    (tmp_path / "go").touch()
    assert seen.result(60) == [0, bytes(50_000)]


def test_an_input_that_fails_or_is_cancelled_lets_the_next_call_to_an_actor_go(client, tmp_path):
    tally, gate = client.actor(Tally), client.submit(once_there, tmp_path / "go", 7)
    cancelled, failed = client.submit(abs, gate), client.submit(fail_at, 7, gate)
    calls = [tally.note([gate, cancelled]), tally.note(failed), tally.note(gate)]
    assert cancelled.cancel() and isinstance(calls[0].exception(60), CancelledError)
    (tmp_path / "go").touch()
    assert (repr(calls[1].exception(60)), calls[2].result(60)) == ("KeyError(7)", [0, 7])
    assert [each.result(60)[-1] for each in [tally.note(call) for call in chain(client, 300, add, 1)]] == [
        *range(1, 301)
    ]


class Forgetful(MethodFuture):
    """It has the wrong result to pass on."""

    pickled_result = property(lambda self: pickle.dumps("wrong") if self.done() else None, lambda *_: None)


def heard_by_node(client, actor):
    """Wait until an actor's node has read all that was sent to it, and deleted the requests to keep results."""
    client._session.outbox.flush()
    stream = calls_key(client._session.link.keys, actor._state.key)
    entries = partial(client._session.link.redis.xrange, stream)
    eventually(lambda: all(read_actor_call(fields[b"call"])[2] != KEEP_RESULT for _, fields in entries()))


def test_work_that_needs_an_actors_answer_is_a_job_at_once_and_gets_it_from_the_node(client, shared_cluster, tmp_path):
    source, sink = client.options(name="source").actor(Tally), client.actor(Tally)
    answer = source.once_there(tmp_path / "go", bytes(50_000))
    sizes = [client.submit(len, answer) for _ in range(20)]
    total, made, noted = client.submit(sum, sizes), client.actor(Tally, answer), sink.note(answer)
    group = client.group([{"cpu": 0.1}], after=answer)
    shared_cluster.cli("hold", sizes[0].job)
    shared_cluster.cli("release", sizes[0].job)
    for job in f"{sizes[0].job}", made._state.await_id(), group.id:
        assert "It runs after once_there() of the actor source." in shared_cluster.cli("why", job).stdout
    assert f"job {sizes[0].job}" in shared_cluster.cli("why", total.job).stdout
    assert "waits for a call to the actor source" in shared_cluster.cli("why", sink._state.await_id()).stdout

    heard_by_node(client, source)
    answer.__class__ = Forgetful
    (tmp_path / "go").touch()
    assert total.result(60) == 20 * 50_000 and group.ready(60)
    assert made.note(1).result(60) == [bytes(50_000), 1] and noted.result(60) == [0, bytes(50_000)]
    client.kill(made)
    eventually(lambda: not client._session.link.redis.keys(f"*results:*{client._session.id}*"))


def test_the_client_passes_on_what_no_node_has_stored(client, connect, shared_cluster, tmp_path):
    tally, capped = client.actor(Tally), client.options(max_workers=1)
    tally._state.ask_to_keep = lambda _: None  # As if it came too late.
    theirs = connect().submit(once_there, tmp_path / "go", "theirs")
    answer = tally.once_there(tmp_path / "go", "answer")
    first, held = capped.submit(once_there, tmp_path / "go", "first"), capped.submit(str, "held")
    expected = f"a call of another client (job {theirs.job}), with 2 more"
    joined = client.submit(" ".join, [theirs, answer, first, held])
    assert expected in " ".join(shared_cluster.cli("why", joined.job).stdout.split())
    (tmp_path / "go").touch()
    assert joined.result(60) == "theirs answer first held"
    eventually(lambda: not client._session.link.redis.keys(f"*results:*{client._session.id}*"))


def test_an_actors_error_or_death_flows_on(client, shared_cluster, tmp_path):
    tally, doomed = client.actor(Tally), client.actor(Tally)
    failing, lost = tally.fail_once_there(tmp_path / "go"), doomed.once_there(tmp_path / "never", 1)
    calls = [client.submit(add, failing, lost)]
    calls += client.submit(abs, calls[0]), client.options(after=failing).submit(abs, 1), tally.note(calls[0])
    made, bereft = client.actor(Tally, failing), client.submit(abs, lost)
    assert calls[1].job and calls[2].job and made._state.await_id() and bereft.job

    (tmp_path / "go").touch()
    assert {repr(call.exception(60)) for call in calls} == {"KeyError('late')"}
    assert isinstance(made.note(1).exception(60).__cause__, KeyError)
    assert shared_cluster.outcome(calls[0].job) == "failed"
    client.kill(doomed)
    assert isinstance(bereft.exception(60), ActorDied)


def test_the_cancelling_of_a_future_that_the_scheduler_does_not_see_flows_on(client, connect, tmp_path):
    other, tally = connect(), client.actor(Tally)
    theirs = other.submit(once_there, tmp_path / "never", 1)
    answer = tally.note(theirs)
    calls = [client.submit(abs, theirs), client.submit(len, answer), client.options(after=answer).submit(abs, 1)]
    calls.append(client.submit(abs, calls[1]))
    made = client.actor(Tally, answer)
    assert all(call.job for call in calls) and made._state.await_id()

    other.kill(theirs)
    assert not wait(calls, 60).not_done and all(call.cancelled() for call in calls)
    assert isinstance(answer.exception(60), CancelledError)
    assert isinstance(made.note(1).exception(60).__cause__, CancelledError)
    assert tally.note(2).result(60) == [0, 2]


def test_a_loop_between_an_actor_and_calls_is_submitted_whole_and_its_backlog_is_not_read_over_and_over(client):
    def reads():
        return client._session.link.redis.info("commandstats").get("cmdstat_hmget", {"calls": 0})["calls"]

    tally, before = client.actor(Tally), reads()
    for _ in range(100):
        last = tally.note(client.submit(len, tally.note(None)))
    assert last.result(60)[2::2] == list(range(2, 202, 2))
    assert reads() - before < 3000  # Of about 500, where looking for every input each time takes 10,000.
