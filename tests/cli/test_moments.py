"""A sequence number that the log hasn't reached never stands for the log's end."""

import pytest
from click.testing import CliRunner

from cohortq.cli.dispatch import cohortq
from cohortq.events.errors import Refused
from tests.logs import export, job, new_cluster, read_back


@pytest.fixture
def log(tmp_path):
    virtual = new_cluster()
    virtual.publish(job("a"))
    events = read_back(virtual.events)
    return export(tmp_path / "log.jsonl", events), events[-1]["seq"]


def invoke(command, file, seq):
    words = command.format(file=file, seq=seq).split()
    return CliRunner().invoke(cohortq, words, standalone_mode=False, catch_exceptions=False)


@pytest.mark.parametrize(
    "command",
    [
        "why a --from {file} --at {seq}",
        "replay {file} --until {seq}",
        "replay {file} --verify --until {seq}",
        "events {file} --until {seq}",
    ],
)
def test_the_last_event_is_a_moment_and_the_next_is_refused(log, command):
    file, last = log
    assert not invoke(command, file, last).return_value
    with pytest.raises(Refused, match=f"no event {last + 1}, as the log ends at event {last}"):
        invoke(command, file, last + 1)


def test_a_reader_can_resume_at_the_next_event_and_no_later(log):
    file, last = log
    assert invoke("events {file} --since {seq}", file, last + 1).stdout == ""
    with pytest.raises(Refused, match="write @1798900000"):
        invoke("events {file} --since {seq}", file, 1798900000)
