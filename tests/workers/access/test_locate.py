"""Commands that meet a cluster that is mistyped, starting or restarting."""

import re
from contextlib import ExitStack
from subprocess import PIPE
from types import SimpleNamespace

import orjson
import pytest
from click.testing import CliRunner
from redis import Redis

from cohortq import Client, Unreachable
from cohortq.cli.commands import status
from cohortq.events.transport.connection import connect
from cohortq.workers.access import locate
from cohortq.workers.access.locate import check_cluster
from cohortq.workers.access.presence import Presence
from cohortq.workers.access.views import PROJECTOR
from tests.harness import PATIENCE_S, reserved_port
from tests.projections.stage import Stage


def test_a_mistyped_cluster_is_refused_with_the_servers_clusters_and_nothing_is_sent(make_cluster):
    cluster, mistyped = make_cluster(nodes=0, projector=False), {"COHORTQ_CLUSTER": "defualt"}
    never = f"The cluster 'defualt' at {cluster.url} has never had a scheduler."
    told = f"{never} Check COHORTQ_CLUSTER: this server has 'default'."

    assert cluster.cli.refusal("submit", "--", "true", env=mistyped).splitlines() == [
        told,
        "cohortq: There is no cluster 'defualt'. `cohortq worker scheduler` starts one.",
    ]
    assert cluster.cli.json("status", env=mistyped, check=False)["problems"][0] == told
    assert cluster.link.redis.keys("*defualt*") == []
    assert cluster.cli.start("worker", "node", env=mistyped, stderr=PIPE).stderr.readline() == f"{told}\n"


def test_a_job_can_be_submitted_before_a_servers_first_scheduler_starts(make_cluster):
    cluster = make_cluster(nodes=0, schedulers=0, projector=False)
    submit = cluster.cli.start("submit", "--name", "early", "--", "true", stderr=PIPE)
    assert submit.stderr.readline() == f"The cluster 'default' at {cluster.url} has never had a scheduler.\n"

    cluster.start_scheduler()

    assert submit.wait(PATIENCE_S) == 0 and cluster.await_event("workload.submitted")["name"] == "early"


def test_a_cluster_that_is_starting_beside_another_is_waited_for(server, monkeypatch):
    second, told = connect(server.url, "second"), []
    with Presence(server.link, "scheduler:a"), ExitStack() as started:
        clock = SimpleNamespace(
            monotonic=lambda: 0, sleep=lambda _: started.enter_context(Presence(second, "scheduler:b"))
        )
        monkeypatch.setattr(locate, "time", clock)
        check_cluster(second, told.append)
        assert locate.led_clusters(second) == ["default", "second"] and len(told) == 1


@pytest.mark.parametrize(("uptime_s", "leader"), [(0, "scheduler:a"), (60, None)])
def test_status_lets_workers_reconnect_only_to_a_server_that_has_just_started(server, monkeypatch, uptime_s, leader):
    def reconnect(_):
        for name in ("scheduler:a", PROJECTOR):
            workers.enter_context(Presence(server.link, name))

    stage, info = Stage(), Redis.info
    stage.submit()
    stage.write_to(server.link)
    server.link.redis.set(server.link.keys("leader"), "scheduler:a")
    monkeypatch.setattr(Redis, "info", lambda *args: info(*args) | {"uptime_in_seconds": uptime_s})
    monkeypatch.setattr(status, "time", SimpleNamespace(monotonic=lambda: 0, sleep=reconnect))
    with ExitStack() as workers:
        shown = CliRunner().invoke(status.status, ["--json", "--url", server.url], catch_exceptions=False)
    assert orjson.loads(shown.stdout)["leader"] == leader


def test_a_wrong_sentinel_address_is_one_line_with_each_reason(cli, make_server):
    closed, plain = reserved_port(), make_server(port=reserved_port(), requirepass="other").options["port"]
    hosts = f"127.0.0.1:{closed},127.0.0.1:{plain}"

    assert re.fullmatch(
        rf"cohortq: Redis at redis\+sentinel://\S+@{hosts}/main is out of reach: No sentinel names a working primary "
        rf"for 'main' \(Error \d+ connecting to 127.0.0.1:{closed}. Connection refused; invalid username[^<]*\)\.\n",
        cli.refusal("list", "--url", f"redis+sentinel://:secret@{hosts}/main"),
    )


def test_a_user_who_may_not_list_channels_is_let_through(server):
    server.link.redis.execute_command("ACL", "SETUSER", "default", "-pubsub|channels")
    told = []
    check_cluster(server.link, told.append)
    assert told == []


def test_a_client_is_refused_a_mistyped_cluster_too(server, monkeypatch):
    monkeypatch.setenv("COHORTQ_CLUSTER", "defualt")
    monkeypatch.setattr(locate, "START_UP_S", 0)
    with Presence(server.link, "scheduler:a"), pytest.raises(Unreachable, match="There is no cluster 'defualt'"):
        Client(server.url)
