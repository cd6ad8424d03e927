"""The identity socket, the folder that it is in, and how commands choose between it and other clusters."""

import os
import socket
import threading
from contextlib import nullcontext

import orjson
import pytest

from cohortq import Refused, Unreachable
from cohortq.events.transport.connection import connect
from cohortq.events.transport.urls import parse_url
from cohortq.workers.access import locate
from cohortq.workers.access.identity import asking, enrolment, serving
from cohortq.workers.access.local import shared_folder
from cohortq.workers.access.local.shared_folder import SharedFolder
from cohortq.workers.supervisor.sharing import obstacles_for_users
from tests.harness import PATIENCE_S

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can have a shared cluster's folder.")


def test_a_user_whose_look_up_hangs_and_who_keeps_calling_holds_up_nobody_else(fake_link, tmp_path, monkeypatch):
    server, released = serving.IdentityServer(fake_link, SharedFolder(tmp_path)), threading.Event()
    monkeypatch.setattr(server, "_answer", lambda uid: {"url": str(uid == 2 or released.wait(PATIENCE_S))})

    def call(uid):
        ours, theirs = socket.socketpair()
        monkeypatch.setattr(serving, "peer_uid", lambda _: uid)
        server._queue(theirs)
        return ours

    stuck = [call(1) for _ in range(3 * serving.WAITING_CALLS_OF_USER)]
    assert orjson.loads(call(2).recv(100)) == {"url": "True"}

    released.set()
    answered = [connection for connection in stuck if connection.recv(100)]
    assert serving.WAITING_CALLS_OF_USER <= len(answered) <= 2 * serving.WAITING_CALLS_OF_USER


def test_a_socket_that_root_does_not_serve_is_not_believed(tmp_path, monkeypatch):
    folder = SharedFolder(tmp_path)
    monkeypatch.setattr(asking, "peer_uid", lambda _: 1000)
    with socket.socket(socket.AF_UNIX) as listener, folder.short_path() as path:
        listener.bind(str(path / folder.identity_socket.name))
        listener.listen()
        with pytest.raises(Refused, match="served by uid 1000 and not by root"):
            asking.ask_identity(folder, PATIENCE_S)


@needs_root
def test_a_folder_serves_one_cluster_at_a_time(make_server, tmp_path):
    folder, (ours, theirs) = SharedFolder(tmp_path), (make_server().link for _ in range(2))
    for link, password in (ours, "one"), (theirs, "two"):
        link.redis.hset(link.keys("accounts"), "root", orjson.dumps([["root"], True]))
        link.redis.hset(link.keys("passwords"), "root", password)

    serving.serve_identities(ours, folder)  # No scheduler leads, and root is known.
    serving.serve_identities(ours.another(), folder)
    with pytest.raises(Refused, match="Another shared cluster uses"):
        serving.serve_identities(theirs, folder)


@pytest.mark.parametrize(("is_public", "passphrase"), [(True, ""), (False, ""), (True, "&ssl_password=phrase")])
def test_a_users_url_has_a_client_key_only_if_that_is_no_secret(is_public, passphrase, monkeypatch):
    link = connect(f"rediss://:admins@head:1?ssl_ca_certs=/ca&ssl_certfile=/cert&ssl_keyfile=/key{passphrase}")
    monkeypatch.setattr(enrolment, "password_of", lambda *_: "hers")
    monkeypatch.setattr(enrolment, "closed_to_others", lambda file: not is_public and file.name == "key")

    url = enrolment.account_url(link, "alice")

    assert ("ssl_keyfile" in parse_url(url).options) == (is_public and not passphrase)
    assert "ssl_ca_certs=/ca" in url and "admins" not in url and "phrase" not in url


@needs_root
def test_a_folder_that_others_could_have_written_to_is_refused(tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    os.chown(theirs, 1000, 1000)
    (open_to_all := tmp_path / "open").mkdir()
    (open_to_all / "planted").touch()
    open_to_all.chmod(0o777)
    for path in theirs, open_to_all:
        with pytest.raises(Refused, match="only root can write to"):
            SharedFolder(path).prepare()


@needs_root
@pytest.mark.parametrize(
    ("owner", "mode", "is_safe"), [(0, 0o1777, True), (0, 0o777, False), (0, 0o775, False), (1000, 0o755, False)]
)
@pytest.mark.parametrize("way", ["parent/new/shared", "parent/link/shared", "link_to_link/shared"])
def test_a_folder_that_others_could_replace_is_refused_before_anything_is_made(
    tmp_path, monkeypatch, owner, mode, is_safe, way
):
    for name in "parent", "safe":
        (tmp_path / name).mkdir(0o755)
    (tmp_path / "parent/link").symlink_to("../safe")
    (tmp_path / "link_to_link").symlink_to("parent/link")
    os.chown(tmp_path / "parent", owner, owner)
    (tmp_path / "parent").chmod(mode)
    monkeypatch.setenv("COHORTQ_SHARED", str(tmp_path / way))

    with nullcontext() if is_safe else pytest.raises(Refused, match=f"control {tmp_path}/parent, so"):
        SharedFolder.of_machine().prepare()

    assert (tmp_path / way).exists() == is_safe


@needs_root
def test_a_user_s_link_in_a_sticky_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "roots").mkdir(0o700)
    (link := tmp_path / "link").symlink_to("roots")
    os.lchown(link, 1000, 1000)
    tmp_path.chmod(0o1777)
    monkeypatch.setenv("COHORTQ_SHARED", str(link))
    with pytest.raises(Refused, match=f"control {link}, so"):
        SharedFolder.of_machine().prepare()


def test_up_names_the_folder_that_keeps_users_from_the_installation_or_the_socket(tmp_path, monkeypatch):
    (python := tmp_path / "python").touch(0o700)
    monkeypatch.setattr("sys.executable", str(python))
    tmp_path.chmod(0o700)
    closed = shared_folder.closed_to_others(python)

    installation, way, *_ = obstacles_for_users(SharedFolder(tmp_path))

    assert "can't run this installation" in installation and f"may not read {closed}." in installation
    assert f"may not enter {closed}." in way


def test_a_command_starts_no_cluster_on_a_machine_of_a_shared_one_or_in_a_job(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_folder, "USUAL_SHARED_FOLDER", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    for name in "COHORTQ_HOME", "COHORTQ_SHARED":
        monkeypatch.delenv(name)
    with monkeypatch.context() as in_job, pytest.raises(Unreachable, match="starts no other"):
        in_job.setenv("COHORTQ_JOB", "7")
        locate.open_cluster(start=True)

    (tmp_path / "cluster").write_text("default")
    with pytest.raises(Unreachable, match=r"shared cluster of this machine .* is down"):
        locate.open_cluster(start=True)
    assert not (tmp_path / "data").exists()

    monkeypatch.setenv("COHORTQ_HOME", str(tmp_path / "own"))
    assert locate.shared_folder_in_use() is None
