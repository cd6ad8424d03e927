"""`cohortq usage`, and selecting by labels."""

import csv
import json

import pytest
from click.testing import CliRunner

from cohortq.cli.commands.events import events
from cohortq.cli.commands.usage import usage
from cohortq.cli.render.usage import usage_csv
from cohortq.events.errors import Refused
from tests.harness import ROOT
from tests.projections.stage import Stage

BEGAN_AT = 1_800_000_000


@pytest.fixture
def log(tmp_path):
    stage = Stage(now=BEGAN_AT)
    stage.join("n1", {"cpu": 2, "gpu": 2})
    stage.submit("train", user="ana", resources={"cpu": 2, "gpu": 1}, labels={"project": "x", "try": "1"})
    stage.submit("serve", user="bo", labels={"project": "x"})
    stage.wait(7200)
    stage.finish("train")
    stage.wait(3600)
    stage.submit("last")
    return str(stage.export(tmp_path / "log.jsonl"))


def told(command, *args):
    return CliRunner().invoke(command, args, catch_exceptions=False)


def test_an_export_is_totalled_up_to_its_last_event_as_a_table_json_or_csv(log):
    assert [line.split() for line in told(usage, log).stdout.splitlines()[1:]] == [
        ["ana", "1", "4.00", "2.00", "0s"],
        ["bo", "1", "1.00", "0.00", "2h"],
        ["-", "1", "0.00", "0.00", "0s"],
    ]
    period = "--by", "label:project", "--since", f"@{BEGAN_AT + 3600}", "--until", f"@{BEGAN_AT + 9000}"
    row = {"name": "x", "jobs": 2, "cpu_hours": 2.5, "gpu_hours": 1, "mean_wait_s": 7200}
    assert json.loads(told(usage, log, *period, "--json").stdout) == [row]
    assert told(usage, log, *period, "--csv").stdout == f'{",".join(row)}\n"x",2,2.5,1.0,7200.0\n'


def test_it_says_when_the_history_does_not_reach_back_far_enough(log):
    assert not told(usage, log).stderr and not told(usage, log, "--since", "1").stderr
    assert "The log begins at" in told(usage, log, "--since", f"@{BEGAN_AT - 1}").stderr
    expired = str(ROOT / "tests/fixtures/format-1/states/mixed-1/expired-start.jsonl.gz")
    assert "kept only from" in told(usage, expired).stderr
    assert "kept only from" in told(usage, expired, "--since", "1").stderr


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--by label", "label:KEY"),
        ("--by label:", "label:KEY"),
        ("--csv --json", "not both"),
        ("--since @1900000000 --until @1800000000", "after --until"),
        ("--until 9999", "--until: There is no event 9999"),
    ],
)
def test_flags_that_make_no_sense_are_refused(log, flags, problem):
    with pytest.raises(Refused, match=problem):
        told(usage, log, *flags.split())


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "\uff1d1", 'a";=1', "a\n=1"])
def test_no_name_becomes_a_formula_in_a_spreadsheet(name):
    text = usage_csv([{"name": name, "jobs": 1, "cpu_hours": 0, "gpu_hours": 0, "mean_wait_s": None}])
    _, line = text.splitlines()
    [[cell, *others]] = csv.reader([line])
    assert cell[0] in "'\\a" and len(others) == 4
    assert len(next(csv.reader([line], delimiter=";"))) == 1


def test_events_are_selected_by_all_the_labels_that_are_given(log):
    def jobs(*labels):
        lines = told(events, log, "--json", *(f"--label={label}" for label in labels)).stdout.splitlines()
        return {event["name"] for event in map(json.loads, lines) if "name" in event}

    assert (jobs("project=x"), jobs("project=x", "try=1"), jobs("project=y")) == ({"train", "serve"}, {"train"}, set())


def test_some_seconds_of_work_do_not_read_as_none(log):
    period = "--since", f"@{BEGAN_AT + 100}", "--until", f"@{BEGAN_AT + 109}"
    assert told(usage, log, *period).stdout.splitlines()[1].split()[:4] == ["ana", "1", "0.0050", "0.0025"]
