"""A shared cluster as its users meet it: real Unix users, who type commands and set nothing up."""

import json
import shutil
import socket
import subprocess
import urllib.request
from urllib.error import HTTPError

import pytest
import redis

from cohortq.events.transport.connection import connect
from cohortq.events.transport.urls import parse_url
from cohortq.workers.access.accounts import account_of
from cohortq.workers.access.history import LiveHistory
from cohortq.workers.access.identity.enrolment import Enrolment
from tests.harness import Cli, eventually
from tests.shared_lab import ADMINS, GROUPS


def logged(lab, type, **fields):
    wanted = (fields | {"type": type}).items()
    return [event for event in LiveHistory(lab.admin_link()).events(0) if wanted <= event.items()]


def test_the_kernel_says_who_a_user_is_whatever_their_variables_say(lab):
    claim = {"USER": "root", "LOGNAME": "root"}
    assert lab.alice.json("whoami", env=claim).items() >= {"user": "alice", "admin": False}.items()
    assert lab.carol("whoami").stdout == "carol, an admin of the shared cluster 'default'. Groups: carol, wheel.\n"


def test_a_job_runs_as_its_owner_and_holds_no_password(lab):
    token, admins = lab.alice.token(), parse_url(lab.admin_url).options["password"]
    script = "umask 027; cohortq run -- sh -c 'id -un; id -Gn; touch made; cat /proc/self/environ'"

    printed = lab.alice.shell(script, env={"COHORTQ_URL": token}).stdout

    made = (lab.alice.folder / "made").stat()
    assert printed.splitlines()[:2] == ["alice", "alice vision"]
    assert (made.st_uid, made.st_mode & 0o777) == (lab.alice.uid, 0o640)
    assert admins not in printed and parse_url(token).options["password"] not in printed


def test_users_reach_the_server_but_not_its_data_or_password(lab):
    readable = lab.bob.shell(f"find {lab.shared} -type f -readable 2>/dev/null || true").stdout.split()
    assert sorted(readable) == [str(lab.shared / "address"), str(lab.shared / "cluster")]
    with pytest.raises(redis.AuthenticationError):
        connect(f"unix://{lab.shared}/redis.sock").redis.ping()
    assert "only root starts and stops" in lab.bob.refusal("down")


def test_a_user_is_shown_no_setting_and_given_no_advice_that_is_for_the_servers_admin(lab):
    assert "appendonly yes, maxmemory-policy noeviction" in lab.bob("status").stdout
    admin, account = lab.admin_link(), parse_url(lab.bob.token()).options["username"]
    admin.call("ACL", "SETUSER", account, "-zcard")
    try:
        refusal = lab.bob.refusal("list")
    finally:
        admin.call("ACL", "SETUSER", account, "+zcard")
    assert "Redis denies bob this" in refusal and "ACL" not in refusal


def test_only_a_jobs_owner_and_admins_change_it_or_read_it_and_everyone_sees_it(lab):
    job = lab.alice.submit("--name", "private", "--", "sh", "-c", "echo $KEY; sleep 600", env={"KEY": "s3cret"})
    eventually(lambda: lab.alice("logs", job).stdout == "s3cret\n")

    for command in ("cancel", "--force", job), ("logs", job), ("rerun", job):
        assert "its owner" in lab.bob.refusal(*command)
    assert "Only an admin" in lab.bob.refusal("apply", lab.bob.write("mine.yaml", "admins: [bob]"))
    assert "Only an admin" in lab.bob.refusal("cordon", socket.gethostname())
    assert lab.bob.json("show", "alice/private")["id"] == job
    assert "private" in lab.bob("why", job).stdout
    assert lab.carol("logs", job).stdout == "s3cret\n"

    lab.carol("cancel", "--force", job)
    assert logged(lab, "workload.cancelled", workload=job)[0]["sender"] == "carol"


def test_what_a_job_inherited_goes_when_it_succeeds_and_what_it_was_given_stays(lab):
    script = "echo $INHERITED $GIVEN"
    lab.alice("run", "--name", "once", "--env", "GIVEN=kept", "--", "sh", "-c", script, env={"INHERITED": "old"})

    again = lab.alice("rerun", "once", env={"INHERITED": "new"})

    job = again.stdout.strip()
    eventually(lambda: logged(lab, "workload.ended", workload=job))
    assert lab.alice("logs", job).stdout == "new kept\n" and "variables" in again.stderr


def test_one_users_mass_of_jobs_does_not_stop_anothers(lab):
    mass = lab.bob.submit("--cpus", "0", "--array", "1-100000", "--", "sleep", "600")
    try:
        eventually(lambda: logged(lab, "task.started", workload=mass))
        assert lab.alice("run", "--cpus", "0", "--", "echo", "mine").stdout == "mine\n"
    finally:
        lab.bob("cancel", mass)


def test_a_name_means_the_callers_own_job(lab):
    alices = lab.alice.submit("--name", "train", "--", "true")
    assert "train" in lab.bob.refusal("submit", "--after", "train", "--", "true")
    bobs = lab.bob.submit("--name", "train", "--", "true")

    assert bobs != alices and lab.alice.json("show", "train")["id"] == alices


def test_a_queue_takes_only_its_users_and_what_a_job_submits_goes_to_its_queue_as_its_owner(lab):
    lab.apply(ADMINS + "queues: {vision: {users: ['@vision'], max_priority: 5}, default: {}}")
    try:
        assert "@vision" in lab.bob.refusal("submit", "--queue", "vision", "--", "true")
        assert "5" in lab.alice.refusal("submit", "--queue", "vision", "--priority", "6", "--", "true")

        laptop = {"COHORTQ_URL": lab.alice.token(), "COHORTQ_HOME": "laptop", "COHORTQ_QUEUE": "default"}
        inner = "cohortq", "run", "--name", "inner", "--", "id", "-un"
        assert lab.alice("run", "--queue", "vision", "--", *inner, env=laptop).stdout == "alice\n"

        [submitted] = logged(lab, "workload.submitted", name="inner")
        assert (submitted["sender"], submitted["queue"]) == ("alice", "vision")
        assert not (lab.alice.folder / "laptop").exists()
    finally:
        lab.root("delete", "queue", "vision")
        lab.root("delete", "queue", "default")


def test_a_call_submits_as_its_owner_and_uses_a_handle(lab):
    script = """
import getpass
from cohortq import Client

class Namer:
    def name(self):
        return getpass.getuser()

def nested(namer):
    with Client() as client:
        return client.submit(getpass.getuser).result(), namer.name().result()

with Client() as client:
    print(*client.submit(nested, client.actor(Namer)).result())
"""
    assert lab.bob.python(script, env={"COHORTQ_URL": lab.bob.token()}).stdout == "bob bob\n"


def test_a_token_works_from_anywhere_until_it_is_revoked_even_through_itself(lab, tmp_path):
    token = lab.carol("token", "--user", "bob").stdout.strip()
    laptop, producer = Cli(tmp_path, token), redis.Redis.from_url(token)
    assert token.startswith("redis://") and laptop.json("whoami")["user"] == "bob"
    assert "Only an admin may name another user" in laptop.refusal("token", "--user", "alice")

    event = json.dumps({"type": "workload.submitted", "name": "raw", "user": "alice", "command": ["true"]})
    if shutil.which("redis-cli"):
        subprocess.run(["redis-cli", "-u", token, "XADD", "cohortq:{default}:inbox:bob", "*", "event", event])
    else:
        producer.xadd("cohortq:{default}:inbox:bob", {"event": event})
    assert eventually(lambda: logged(lab, "workload.submitted", name="raw"))[0]["user"] == "bob"
    assert producer.ping()

    assert "revoked" in laptop("token", "--revoke").stderr

    with pytest.raises(redis.AuthenticationError):
        producer.ping()
    assert "revoked" in laptop.refusal("list")
    assert redis.Redis.from_url(lab.bob.token()).ping()


def test_an_admin_can_make_a_token_for_a_user_who_has_never_come(lab):
    made = lab.root("token", "--user", "ci")
    assert "no Unix user ci" in made.stderr and connect(made.stdout.strip()).redis.ping()


def test_a_change_of_groups_counts_from_the_users_next_command_or_the_next_refresh(lab, monkeypatch):
    link = lab.admin_link()
    try:
        lab.set_groups(GROUPS | {"wheel": (62002, ["carol", "bob"])})
        assert lab.bob.json("whoami")["admin"]
    finally:
        lab.set_groups(GROUPS)

    here = {"bob": ["bob"]}
    monkeypatch.setattr("cohortq.workers.access.identity.enrolment.local_groups", here.get)
    enrolment = Enrolment(link)
    enrolment.refresh()
    assert account_of(link, "bob") == (["bob"], False)

    changes = len(logged(lab, "user.identified"))
    enrolment.refresh()
    assert len(logged(lab, "user.identified")) == changes


def test_a_dashboard_shows_only_its_starters_output_and_only_to_whoever_has_its_address(lab):
    alices, bobs = (user.submit("--", "echo", f"of {user.name}") for user in (lab.alice, lab.bob))
    dashboard = lab.bob.start("dashboard", "--port", "0", stdout=subprocess.PIPE)
    address, _, token = dashboard.stdout.readline().strip().partition("?")
    eventually(lambda: logged(lab, "workload.ended", workload=alices) and logged(lab, "workload.ended", workload=bobs))

    def get(path):
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address + path).read().decode()
        except HTTPError as error:
            return f"{error.code} {error.read().decode()}"

    try:
        assert json.loads(get(f"api/output?job={bobs}&run=0-1-0&{token}"))["stdout"] == "of bob\n"
        refused = get(f"api/output?job={alices}&run=0-1-0&{token}")
        assert refused.startswith("400") and "Only its owner" in refused
        assert get(f"api/output?job={bobs}&run=0-1-0").startswith("401")
    finally:
        dashboard.kill()
