"""What root does with a shared cluster: starting and stopping it, adding machines, and using a Redis of their own."""

import signal
from subprocess import PIPE

import psutil

from cohortq.events.transport.connection import connect
from cohortq.workers.access.history import LiveHistory
from tests.harness import PATIENCE_S, admin_rules_of_manual, eventually, reserved_port


def await_join(link, node, times=1):
    join = {"type": "node.joined", "node": node}.items()
    eventually(lambda: sum(join <= event.items() for event in LiveHistory(link).events(0)) >= times)


def test_a_shared_cluster_starts_under_any_umask_is_never_replaced_by_a_private_one_and_remembers(make_lab):
    lab = make_lab()
    assert "use sudo" in lab.alice.refusal("up", "--shared")
    sudo = {"SUDO_UID": str(lab.alice.uid), "HOME": str(lab.alice.folder), "COHORTQ_HOME": str(lab.alice.folder / "h")}
    started = lab.root.shell("umask 077; cohortq up --shared --detach --no-node", env=sudo | {"COHORTQ_CLUSTER": "lab"})
    assert started.stderr.startswith("The shared cluster is up.")

    token = lab.alice("token")
    assert "works only on this machine" in token.stderr and connect(token.stdout.strip()).keys.cluster == "lab"
    assert "shared cluster is 'lab'" in lab.alice.refusal("list", env={"COHORTQ_CLUSTER": "other"})
    assert "holds the shared cluster 'lab'" in lab.root.refusal("up", "--shared", env={"COHORTQ_CLUSTER": "other"})

    lab.root("down")
    assert "shared cluster of this machine" in lab.alice.refusal("run", "--", "true")
    assert "only root starts and stops" in lab.alice.refusal("up", "--detach")
    assert list(lab.alice.folder.iterdir()) == []

    assert "--no-node" in lab.root("up", "--detach").stderr
    assert lab.bob.json("whoami").items() >= {"user": "bob", "cluster": "lab"}.items()

    supervisor = psutil.Process(int((lab.shared / "local/lab/supervisor.pid").read_text()))
    [scheduler] = [child for child in supervisor.children() if "scheduler" in child.cmdline()]
    scheduler.suspend()
    assert lab.alice.json("whoami")["user"] == "alice"


def test_root_workers_make_their_machine_one_of_the_cluster_and_stand_in_for_each_other(make_lab):
    head, far = make_lab(), make_lab(without=["bob"])
    joining = head.up("--no-node", "--listen", f"127.0.0.1:{reserved_port()}")
    assert "root on every node" in joining.stderr
    line = dict([joining.stdout.split()[0].split("=", 1)])
    link = connect(line["COHORTQ_URL"])

    def start_worker(name, times=1):
        worker = far.root.start("worker", "node", "--name", name, "--resources", "cpu=2", env=line, umask=0o077)
        await_join(link, name, times)
        return worker

    first, second = start_worker("n1"), start_worker("n2")
    first.terminate()
    first.wait(PATIENCE_S)
    assert far.alice("run", "--", "cohortq", "whoami").stdout.startswith("alice, a user of the shared cluster")
    assert "no Unix account named bob" in head.bob("run", "--chdir", "/", "--", "true", check=False).stderr
    assert "Start or stop its `cohortq worker node`" in far.root.refusal("down", "--shared")

    second.send_signal(signal.SIGUSR1)
    second.wait(PATIENCE_S)
    meanwhile = far.alice.start("whoami", stderr=PIPE)
    assert "Waiting" in meanwhile.stderr.readline()
    start_worker("n2", times=2)
    assert meanwhile.wait(PATIENCE_S) == 0


def test_the_manuals_acl_line_is_enough_and_a_worker_that_is_not_root_gives_jobs_only_their_owners_url(
    make_lab, make_server
):
    lab, port = make_lab(), reserved_port()
    server = make_server(port=port, requirepass="another")
    server.link.call("ACL", "SETUSER", "cohortq", *admin_rules_of_manual()[0])
    admin = {"COHORTQ_URL": f"redis://cohortq:PASSWORD@127.0.0.1:{port}"}
    lab.root.start("worker", "scheduler", "--shared", env=admin)
    lab.root.start("worker", "projector", env=admin)
    lab.alice.start("worker", "node", "--name", "alices", env=admin)
    await_join(server.link, "alices")
    lab.root("apply", lab.root.write("quotas.yaml", "rq_user: alice"), env=admin)

    token = {"COHORTQ_URL": lab.root("token", "--user", "alice", env=admin).stdout.strip()}
    printed = lab.alice("run", "--", "sh", "-c", "cohortq whoami; cat $COHORTQ_URL_FILE", env=token).stdout
    assert printed.startswith("alice, a user") and printed.endswith(token["COHORTQ_URL"])
    assert "needs the admin account's URL" in lab.alice.refusal("worker", "node", env=token)

    lab.root("token", "--user", "alice", "--revoke", env=admin)
    assert lab.root.json("status", env=admin)["nodes"] == {"ready": 1}
    assert [entry for entry in server.link.redis.acl_log() if entry["username"] == "cohortq"] == []


def test_a_node_that_lacks_the_owner_fails_one_task_and_leaves_the_rest_to_others(make_lab):
    head, far = make_lab(), make_lab(without=["bob"])
    joining = head.up("--resources", "cpu=1", "--listen", f"127.0.0.1:{reserved_port()}")
    line = dict([joining.stdout.split()[0].split("=", 1)])
    far.root.start("worker", "node", "--name", "far", "--resources", "cpu=8", env=line)
    await_join(connect(line["COHORTQ_URL"]), "far")

    head.bob("submit", "--name", "sweep", "--array", "1-20", "--chdir", "/", "--", "true")
    assert "no Unix account named bob" in head.bob("wait", "sweep", check=False).stderr
    assert head.bob.json("show", "sweep")["tasks"].items() >= {"failed": 1, "succeeded": 19}.items()
    assert "Can't find the Unix account of bob" in head.root("nodes").stdout


def test_only_a_user_whose_personal_cluster_is_still_up_is_told_how_to_reach_it(make_lab):
    lab = make_lab()
    lab.alice("up", "--detach", "--no-node")
    job = lab.alice("submit", "--hold", "--", "true").stdout.strip()
    lab.up("--no-node")
    own = {"COHORTQ_HOME": str(lab.alice.folder / ".local/share/cohortq")}
    way = f"`COHORTQ_HOME={own['COHORTQ_HOME']} cohortq list`"

    assert lab.alice("list").stderr.count(way) == 1 and way in lab.alice.refusal("down")
    assert "personal" not in lab.bob("list").stderr
    assert lab.alice("cancel", job, env=own).stderr == ""
    lab.alice("down", env=own)
    assert "personal" not in lab.alice("list").stderr
