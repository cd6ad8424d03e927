"""Calls that make calls of their own, on a cluster with one CPU to spare."""

import asyncio
import os
import sys
from concurrent.futures import as_completed, wait

from cohortq import Client
from tests.harness import eventually


def fibonacci(n):
    if n < 2:
        return n
    with Client() as client:
        return sum(client.map(fibonacci, [n - 1, n - 2]))


def wait_in_every_way():
    async def awaited(call):
        return await call

    with Client() as client:
        found = [client.submit(abs, -1).result()]
        found += [call.result() for call in wait([client.submit(abs, -2)]).done]
        found += [call.result() for call in as_completed([client.submit(abs, -3)])]
        found.append(asyncio.run(awaited(client.submit(abs, -4))))
        last = client.submit(abs, client.submit(int, -5))
    return [*found, last.result()], os.environ["COHORTQ_JOB"], last.job


class Boss:
    def delegate(self, n):
        with Client() as client:
            return client.submit(abs, n).result()


def test_nested_calls_end_though_their_callers_hold_the_whole_quota(make_cluster, connect):
    cluster = make_cluster(1, "cpu=2")
    cluster.publish({"type": "quotas.applied", "queues": {"lab": {"quota": {"cpu": 1}}, "other": {}}})
    client = connect(cluster).options(queue="lab", priority=7)

    recursive, waiting = client.submit(fibonacci, 3), client.submit(wait_in_every_way)
    assert recursive.result(60) == 2
    found, caller, nested = waiting.result(60)
    assert found == [1, 2, 3, 4, 5]
    assert client.options(resources={"cpu": 1}).actor(Boss).delegate(-6).result(60) == 6

    [submitted] = cluster.events("workload.submitted", workload=nested)
    assert (submitted["queue"], submitted["priority"]) == ("lab", 7)
    [loan] = cluster.events("workload.admitted", workload=nested)[0]["cpu_loans"]
    assert (loan["workload"], loan["of_quota"]) == (caller, 1000)
    cluster.cli("replay", "--verify")


class Asker:
    """An actor, as a wait also ends with its job, and then the end that the client reports wouldn't be logged."""

    def ask(self, boss, n):
        return boss.delegate(n).result()


def test_an_actor_with_no_cpus_a_group_and_a_command_get_their_calls_run_on_a_full_node(make_cluster, connect):
    cluster = make_cluster(1, "cpu=1")
    client = connect(cluster)

    asker = client.options(resources={"cpu": 1}).actor(Asker)
    assert asker.ask(client.actor(Boss), -1).result(60) == 1
    eventually(lambda: ["caller" in each for each in cluster.events("actor.awaited")] == [True, False])
    client.kill(asker)
    with client.group([{"cpu": 1}]) as group:
        assert client.options(group=group).submit(fibonacci, 2).result(60) == 1
    driver = "from cohortq import Client; print(Client().submit(abs, -3).result(60))"
    assert cluster.cli("run", "--", sys.executable, "-c", driver).stdout == "3\n"
