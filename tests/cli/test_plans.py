"""`cordon --from` and `update --time`, on a real cluster."""

import json


def test_a_window_is_shown_and_keeps_a_job_waiting_until_its_limit_is_short_enough(make_cluster):
    cli = make_cluster(nodes=2).cli
    planned = cli("cordon", "n1", "n2", "--from", "in 2h", "--for", "1h", "--reason", "new driver", "--json")
    [window], _ = (node["maintenance"] for node in json.loads(planned.stdout))
    assert round(window["ends_at"] - window["starts_at"]) == 3600 and "n2 is out for maintenance" in planned.stderr
    assert "maintenance planned from" in cli("nodes").stdout and "n1, n2: maintenance planned" in cli("status").stdout

    cli("submit", "--name", "job", "--time", "3h", "--", "true")
    assert "wouldn't end before the maintenance of n1" in cli("why", "job").stdout
    for refused in (
        ("update", "job", "--time", "+90"),
        ("cordon", "n1", "--for", "2"),
        ("cordon", "n1", "--from", "1800"),
    ):
        assert cli(*refused, check=False).returncode == 2
    assert json.loads(cli("update", "job", "--time", "-2h", "--json").stdout)["jobs"][0]["time_s"] == 3600
    cli("wait", "job")
    cli("wait", cli("rerun", "job").stdout.strip())

    assert "cancelled" in cli("uncordon", "n1").stderr
    assert json.loads(cli("cordon", "n1", "--for", "1h", "--json").stdout)["state"] == "cordoned"
    cli("replay", "--verify")
