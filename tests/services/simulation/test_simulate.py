import gzip
import json

import pytest
from click.testing import CliRunner

from cohortq.cli.commands.simulate import simulate
from cohortq.events.errors import Refused
from cohortq.services.replay.invariants import violations
from cohortq.services.simulation import Run, VirtualCluster

SCENARIO = """\
name: turns
steps:
  - node: {name: n1, resources: {cpu: 2}}
  - submit: {name: a, resources: {cpu: 2}, time: 1m}
  - submit: {name: b, resources: {cpu: 2}}
    expect: {running: [a], pending: [b], nodes: {a: [[n1]]}}
  - wait: 1m
    expect: {running: [b], failed: [a]}
  - finish: b
"""


@pytest.fixture
def played(tmp_path):
    def run(text, *flags, name="a.yaml"):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return CliRunner().invoke(
            simulate, [str(tmp_path / name), *flags], standalone_mode=False, catch_exceptions=False
        )

    return run


def test_a_scenario_gives_a_state_a_step_or_only_the_last(played):
    result = played(SCENARIO, "--json")
    states = json.loads(result.stdout)["states"]
    assert result.return_value == 0
    assert [state["running"] for state in states] == [[], ["a"], ["a"], ["b"], []]
    assert json.loads(played(SCENARIO, "--json", "--final").stdout)["states"] == states[-1:]


def test_without_json_a_step_is_a_line(played):
    assert " ".join(played(SCENARIO).stdout.splitlines()[3].split()) == "3 submit b running: a (n1); pending: b"


@pytest.mark.parametrize("flags", [[], ["--final"]])
def test_a_difference_exits_1_and_names_its_line(played, flags):
    result = played(SCENARIO.replace("pending: [b]", "pending: []"), *flags)
    assert result.return_value == 1
    assert "line 6: turns, step 3: pending: expected [], got ['b']" in result.stderr


def test_refused_work_fails_and_the_scenario_goes_on(played):
    result = played(SCENARIO.replace("{cpu: 2}, time", "{gpu: 1.5}, time"), "--json", "--final")
    assert json.loads(result.stdout)["states"][0]["failed"] == ["a"]
    assert "step 2: a failed" in result.stderr


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("submit: {name: c, resorces: {}}", "Did you mean 'resources'"),
        ("submit: {name: a}", "a is taken"),
        ("kill: n2", "no node named 'n2'"),
        ("cancel: c", "no workload named 'c'"),
        ("{wait: 1, kill: n1}", "exactly one of"),
        ("apply: [{queues: {q: {quota: 1}}}]", r"apply\[0\].queues.q.quota"),
    ],
)
def test_a_slip_in_a_scenario_is_refused_with_its_line(played, step, message):
    with pytest.raises(Refused, match=f"line 10: .*{message}"):
        played(f"{SCENARIO}  - {step}\n")


def trace(*jobs):
    """Each job is its submit time, run time, processors and limit."""
    lines = [f"{n} {at} -1 {run} 1 -1 -1 {size} {limit}" for n, (at, run, size, limit) in enumerate(jobs, 1)]
    return "\n".join(["; MaxProcs: 4", *lines])


@pytest.mark.parametrize(
    ("strategy", "starts"),
    [("StrictFIFO", [0, 100, 200, 200]), ("BestEffortFIFO", [0, 502, 2, 100]), ("Backfill", [0, 100, 200, 3])],
)
def test_a_trace_plays_by_the_strategy(played, strategy, starts):
    jobs = trace((0, 100, 3, 100), (1, 100, 4, 100), (2, 500, 1, 500), (3, 50, 1, 50))
    result = played(jobs, "--json", "--strategy", strategy, name="a.swf.gz")
    assert list(json.loads(result.stdout)["starts"].values()) == starts


def test_run_times_are_cut_to_the_request_and_jobs_that_cannot_run_are_counted(played):
    result = played(trace((0, 900, 4, 100), (0, 100, 4, 200), (0, 0, 1, 10), (0, 5, 9, 10)), "--json", name="a.swf")
    figures = json.loads(result.stdout)
    assert (figures["mean_wait_s"], figures["mean_bounded_slowdown"], figures["utilisation"]) == (50, 1.5, 1)
    assert "no run time: 1" in result.stderr and "more processors than the machine has: 1" in result.stderr


@pytest.mark.parametrize("size", ["; MaxProcs: 8\n; MaxNodes: 2", "; MaxNodes: 8", "; MaxProcs: -1\n; MaxNodes: 8"])
def test_a_job_with_no_request_has_the_processors_that_it_got_and_no_limit(played, size):
    result = played(f"{size}\n1 0 -1 100 8 -1 -1 -1 -1\n2 10 -1 50 4 -1 -1 -1 -1", "--json", name="a.swf")
    assert json.loads(result.stdout)["starts"] == {"1": 0, "2": 100}


def outcomes(virtual):
    return [(event["time"], event["outcome"]) for event in virtual.events if event["type"] == "workload.ended"]


@pytest.mark.parametrize("kind", [{"command": ["x"]}, {"command": ["x"], "replicas": 2}, {"external": True}])
@pytest.mark.parametrize(("seconds", "outcome"), [(60, "succeeded"), (61, "failed")])
def test_work_may_use_all_of_its_time_limit_and_no_more(kind, seconds, outcome):
    virtual = VirtualCluster(run_of=lambda workload, index: Run(seconds), keep_events=True)
    virtual.join("n1", {"cpu": 2})
    virtual.publish({"type": "workload.submitted", "time": 60, **kind})
    virtual.advance()
    assert outcomes(virtual) == [(60, outcome)]


def test_leased_tasks_run_back_to_back_and_a_long_one_holds_none_back():
    virtual = VirtualCluster(run_of=lambda workload, index: Run(60 if index == 50 else 0.001), keep_events=True)
    virtual.join("n1", {"cpu": 2})
    virtual.publish({"type": "workload.submitted", "command": ["x"], "array": "0-499"})
    virtual.advance(10)
    assert [workload.unfinished for workload in virtual.cluster.workloads.values()] == [1]
    assert any(event["type"] == "lease.extended" for event in virtual.events)
    assert not list(violations(virtual.cluster))


def test_every_nth_job_that_has_to_wait_gets_a_forecast(played):
    jobs = trace((0, 50, 4, 100), (1, 100, 4, 100), (2, 100, 4, 100), (3, 100, 4, 100), (4, 100, 4, 100))
    figures = json.loads(played(jobs, "--json", "--forecasts", "2", name="a.swf").stdout)
    assert figures["forecasts"] == {"3": 200, "5": 400}
    assert figures["median_forecast_error_s"] == 50
