import gzip
import json
import random
from functools import cache

import pytest
from click.testing import CliRunner

from cohortq.cli.dispatch import cohortq
from cohortq.events.errors import CohortqError, DamagedLog
from cohortq.events.moments import When
from cohortq.projections.fold import fold
from cohortq.projections.state.cluster import Cluster
from cohortq.services.passes.current import RULES
from cohortq.services.replay.verify import verify
from cohortq.services.simulation import Run
from cohortq.workers.access.history import Export
from cohortq.workers.access.history import export as export_module
from cohortq.workers.access.history.retention import Retention
from tests.logs import export, job, new_cluster, passes, portrait, random_log, read_back, sealed


@cache
def story():
    """`first` runs on n1, `other` on n2, and `second` waits for the quota that `first` holds."""
    virtual = new_cluster(run_of=lambda workload, index: Run(10))
    virtual.publish({"type": "quotas.applied", "queues": {"a": {"quota": {"cpu": 1}}, "b": {"quota": {"cpu": 1}}}})
    virtual.join("n1", {"cpu": 1})
    virtual.join("n2", {"cpu": 1})
    for name, queue, node in (("first", "a", "n1"), ("second", "a", "n1"), ("other", "b", "n2")):
        virtual.publish(job(name, queue=queue, affinity={"node": node}, command=["echo", "\x1b[2J\nred"]))
        virtual.advance(virtual.now + 1)
    virtual.advance()
    return read_back(virtual.events)


def seq_of(type, **fields):
    return next(event["seq"] for event in story() if {"type": type, **fields}.items() <= event.items())


def changed(seq, **fields):
    return [event | fields if event["seq"] == seq else event for event in story()]


@pytest.fixture
def log(tmp_path):
    return export(tmp_path / "log.jsonl", story())


def cohortq_in_process(*args):
    return CliRunner().invoke(cohortq, list(map(str, args)), standalone_mode=False, catch_exceptions=False)


def listed(*args):
    return [json.loads(line) for line in cohortq_in_process("events", "--json", *args).stdout.splitlines()]


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: b"\n  \n" + data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
        gzip.compress,
    ],
)
def test_an_export_reads_the_same_however_it_was_saved(log, save):
    exact = log.read_bytes()
    log.write_bytes(save(exact))
    assert cohortq_in_process("events", log, "--json").stdout_bytes == exact


def test_an_export_can_be_piped_to_a_machine_with_no_server(cli, log):
    assert "Verified" in cli("replay", "-", "--verify", input=log.read_text()).stdout


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda lines: [*lines[:6], lines[6].replace(b'"time":1', b'"time":2'), *lines[7:]], "Event 7 was changed"),
        (lambda lines: lines[:6] + lines[7:], "Event 7 is missing"),
        (lambda lines: lines[:6] + lines[5:], "Event 6 is repeated"),
        (lambda lines: [*lines[:6], lines[6][:30]], "Event 7 is damaged"),
    ],
)
def test_a_damaged_line_is_reported_with_its_number(log, damage, said, monkeypatch):
    monkeypatch.setattr(export_module, "READ_BYTES", 500)
    log.write_bytes(b"\n\n" + b"\n".join(damage(sealed(story()))))

    verified = cohortq_in_process("replay", log, "--verify")

    assert verified.return_value == 1 and f"line 9: {said}" in verified.stdout
    with pytest.raises(DamagedLog, match=f"line 9: {said}"):
        cohortq_in_process("replay", log)


def test_a_file_that_is_missing_or_empty_is_refused(cli, tmp_path):
    assert "nothing.jsonl can't be read" in cli.refusal("replay", "nothing.jsonl")
    (tmp_path / "empty.jsonl").touch()
    assert "holds no events" in cli.refusal("replay", "empty.jsonl", "--verify")


def test_a_forged_decision_is_shown_with_the_events_around_it(cli, log):
    seq = seq_of("workload.admitted")
    export(log, changed(seq, spots=[{"node": "n2"}]))

    done = cli("replay", log, "--verify", check=False)

    assert done.returncode == 1
    assert f"line {seq}: Event {seq} differs in spots" in done.stdout
    assert all(f'"seq":{near},' in done.stdout for near in (seq - 2, seq + 2))


def test_a_log_that_ends_inside_a_pass_lacks_a_decision():
    seq = seq_of("workload.admitted")
    assert "lacks a decision" in verify(Cluster(), story()[: seq - 1]).difference.what


def test_terms_of_other_rules_are_only_checked_against_the_invariants(log):
    older = changed(1, rules=RULES + 1)
    said = cohortq_in_process("replay", export(log, older), "--verify").stdout
    assert f"under rules {RULES + 1}: only the invariants were checked" in said

    older[seq_of("workload.submitted") - 1] = older[seq_of("workload.submitted") - 1] | {"bundles": [{"cpu": 9000}]}
    assert "invariant is broken" in verify(Cluster(), older).difference.what


def test_no_forgery_ends_in_a_traceback(log, tmp_path):
    chance, original = random.Random(1), random_log(1, steps=15)
    (quotas := tmp_path / "quotas.yaml").write_text("queues: {a: {quota: {cpu: 1}}}")
    outcomes = set()
    for _ in range(25):
        events = [dict(event) for event in original]
        event = chance.choice(events)
        event[chance.choice(list(event))] = chance.choice([None, -1, 0.5, "x", [], [[]], {}, {"a": None}])
        export(log, events)
        for command in (["replay"], ["replay", "--verify"], ["replay", "--with", quotas], ["events", "--node", "n1"]):
            try:
                outcomes.add(cohortq_in_process(*command, log).return_value)
            except CohortqError:
                outcomes.add(2)
    assert outcomes >= {0, 1, 2}


def test_replay_shows_the_cluster_as_it_was(log):
    def states(*flags):
        return {
            job["name"]: job["state"] for job in json.loads(cohortq_in_process("replay", log, *flags).stdout)["jobs"]
        }

    then = seq_of("workload.submitted", name="second")
    assert states("--json", "--until", then) == {"first": "running", "second": "pending"}
    assert states("--json", "--until", "2001-01-01") == {}
    assert set(states("--json").values()) == {"succeeded"}
    text = cohortq_in_process("replay", log, "--until", then).stdout
    assert "n2" in text and "second" in text and "other" not in text


def test_an_indexed_export_gives_the_same_states_from_its_snapshots(tmp_path, monkeypatch):
    monkeypatch.setattr(export_module, "READ_BYTES", 2000)
    history = Export(export(tmp_path / "log.jsonl", events := random_log(2)))
    history.index(Retention(redis_events=100))
    assert history.snapshot_before(When()).position.seq > 0
    for logged in passes(events)[::-17]:
        state = history.state_at(When(seq=logged[0]["seq"])).cluster
        assert portrait(state) == portrait(fold(events[: logged[-1]["seq"]]))


def test_events_are_chosen_by_job_node_queue_type_and_time(log):
    first, second, other = (str(seq_of("workload.submitted", name=name)) for name in ("first", "second", "other"))

    def jobs(*flags):
        return {event["workload"] for event in listed(log, *flags) if "workload" in event}

    assert listed(log, "--job", "second") == listed(log, "--job", second)
    assert jobs("--job", "second") == {second}
    assert jobs("--queue", "a") == {first, second}
    assert jobs("--node", "n2") == {other}
    assert [event["type"] for event in listed(log, "--job", other, "--type", "task.*")] == [
        "task.started",
        "task.finished",
    ]
    assert [event["seq"] for event in listed(log, "--since", 4, "--until", 6)] == [4, 5, 6]
    assert listed(log, "--since", "2999-01-01") == []


def test_a_misspelt_job_or_type_is_refused_with_the_nearest(cli, log):
    assert "'second'" in cli.refusal("events", log, "--job", "secnod")
    assert "'task.started'" in cli.refusal("events", log, "--type", "task.start")


def test_events_name_their_cause_and_leave_users_text_inert(log):
    lines = cohortq_in_process("events", log).stdout.splitlines()
    admission = next(line for line in lines if "workload.admitted" in line and "(second)" in line)
    assert f"(cause: {seq_of('task.finished')} task.finished)" in admission
    assert len(lines) == len(story()) and "\x1b" not in "".join(lines) and "\\x1b[2J" in "".join(lines)
