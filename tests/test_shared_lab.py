"""The lab has real users, and leaves the machine as it is."""

from pathlib import Path

from tests.harness import is_running


def test_a_labs_users_are_real_only_inside_it_and_their_processes_end_with_it(make_lab):
    accounts = Path("/etc/passwd").read_text()
    lab = make_lab(without=["carol"])

    assert lab.alice.shell("id -un; id -Gn; pwd").stdout.split() == ["alice", "alice", "vision", str(lab.alice.folder)]
    assert "version" in lab.bob("--version").stdout and "v=" in lab.bob.shell("valkey-server --version").stdout
    assert lab.bob.execute("ls", lab.alice.folder, check=False).returncode != 0
    assert lab.root.execute("id", "carol", check=False).returncode != 0
    assert Path("/etc/passwd").read_text() == accounts

    daemon = int(lab.bob.shell("setsid sleep 600 >/dev/null 2>&1 & echo $!").stdout)
    lab.close()
    assert not is_running(daemon) and not lab.folder.exists()
