"""What a URL means, and which servers are refused."""

import shutil
import subprocess

import pytest

from cohortq.events.errors import Refused
from cohortq.events.transport.connection import connect
from cohortq.events.transport.keys import Keys
from cohortq.events.transport.urls import parse_url
from cohortq.workers.access.locate import led_clusters
from cohortq.workers.access.presence import Presence, present
from cohortq.workers.access.rpc import RpcClient, RpcResponse, RpcServer
from tests.harness import eventually, reserved_port, running_sentinel

URLS = ["redis://h:1/2", "rediss://h", "unix:///redis.sock", "redis+sentinel://a:1,b:2/main"]


@pytest.mark.parametrize("url", URLS)
def test_an_unknown_option_is_refused_by_name(url):
    with pytest.raises(Refused, match=r"no option 'sls'") as refusal:
        connect(f"{url}?password=hunter2&sls=true")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("redis://h?ssl=maybe", "'maybe' is no value for ssl"),
        ("redis://h?ssl=", "'' is no value for ssl"),
        ("rediss://h?ssl=false", "gives ssl two values"),
        ("redis+sentinel://h/main?ssl_ca_certs=/ca.pem", "ssl_ca_certs would do nothing without TLS"),
        ("unix:///redis.sock?ssl=true", "takes no ssl"),
        ("redis://h?decode_responses=true", "no option 'decode_responses'"),
        ("redis://h?socket_timeout=2", "must be above 5 s"),
        ("redis://h/one", "Check its host, port and database"),
        ("redis+sentinel://h", "as in /mymaster"),
        ("http://h", "must start with redis://"),
    ],
)
def test_a_url_that_cannot_be_honoured_is_refused(url, reason):
    with pytest.raises(Refused, match=reason):
        connect(url)


@pytest.mark.parametrize("url", URLS)
def test_options_mean_the_same_on_every_kind_of_url(url):
    link = connect(f"{url}?db=3&client_name=me&username=u&password=p%26")
    wanted = {"db": 3, "client_name": "me", "username": "u", "password": "p&"}
    assert wanted.items() <= link.redis.get_connection_kwargs().items()


def test_credentials_and_the_database_are_read_from_their_places():
    address = parse_url("redis+sentinel://u:p%40ss@a,[::1]:2/main/4")
    assert address == ({"db": 4, "username": "u", "password": "p@ss"}, "main", (("a", 26379), ("::1", 2)))


@pytest.mark.skipif(not shutil.which("openssl"), reason="It needs openssl to make a certificate.")
def test_tls_reaches_both_the_sentinels_and_the_primary(make_server, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    port, sentinel_port = reserved_port(), reserved_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = {"tls-cert-file": certificate, "tls-key-file": key, "tls-ca-cert-file": certificate, "tls-auth-clients": "no"}
    make_server(tls_port=port, **tls)
    settings = (
        "".join(f"{name} {value}\n" for name, value in tls.items())
        + f"bind 127.0.0.1\nport 0\ntls-port {sentinel_port}\ntls-replication yes\n"
        + f"sentinel monitor main 127.0.0.1 {port} 1\n"
    )
    with running_sentinel(tmp_path, settings):
        for url in f"redis://127.0.0.1:{port}", f"redis+sentinel://127.0.0.1:{sentinel_port}/main":
            eventually(connect(f"{url}?ssl=true&ssl_ca_certs={certificate}").redis.ping, timeout_s=10)


def test_clusters_of_one_name_on_two_databases_do_not_hear_each_other(server):
    first, second = server.link, connect(f"{server.url}?db=1")
    with Presence(second, "scheduler:b"), RpcServer(second, "node n1", lambda _: RpcResponse({})):
        assert (present(first, ""), present(second, "")) == ([], ["scheduler:b"])
        assert (led_clusters(first), led_clusters(second)) == ([], ["default"])
        assert [bool(RpcClient(link).ask_once("node n1", {})) for link in (first, second)] == [False, True]
    assert first.keys.heartbeats != second.keys.heartbeats


def test_the_first_database_keeps_the_channels_that_released_workers_use():
    keys = Keys()
    assert (keys.heartbeats, keys.presence("x")) == ("cohortq:{default}:heartbeats", "cohortq:{default}:presence:x")


def test_redis_cluster_is_refused_by_name(make_server, cli):
    url = make_server(cluster_enabled="yes", port=reserved_port(), cluster_port=reserved_port()).url
    for command in ["submit", "true"], ["status"], ["worker", "scheduler"], ["worker", "projector"], ["worker", "node"]:
        assert "is part of a Redis Cluster" in cli.refusal(command[0], "--url", url, *command[1:])
