"""What flags and files become, with no cluster."""

import os
from types import SimpleNamespace

import click
import pytest

from cohortq.cli.commands.entering import exec_command
from cohortq.cli.commands.submit import submit
from cohortq.cli.jobspec.spec import read_job_spec
from cohortq.cli.jobspec.variables import SET_BY_NODE, SET_BY_NODE_IN_GANG
from cohortq.events.errors import Refused
from cohortq.events.requests import Submit
from cohortq.workers.node.processes.environment import slot_environment, task_environment


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*args):
    typed = submit.make_context("submit", list(args)).params
    return read_job_spec(typed.pop("command"), typed.pop("file"), typed)


def job(*args):
    [request] = read(*args).jobs
    return Submit.model_validate(request)


def test_a_job_asks_for_one_cpu_besides_what_its_flags_ask_for():
    asked = job("--gpus", "0.5", "--mem", "4Gi", "--resource", "licence=1,disk=2", "--", "true").resources
    assert asked == {"cpu": 1000, "gpu": 500, "memory": 4 << 30, "licence": 1000, "disk": 2000}
    assert job("--cpus", "0", "--", "true").resources == {}


def test_the_ranks_of_a_gang_go_to_distinct_nodes_unless_told_otherwise():
    assert (job("--nodes", "2", "--", "true").replicas, job("--nodes", "2", "true").strategy) == (2, "STRICT_SPREAD")
    assert job("--nodes", "2", "--strategy", "pack", "--", "true").strategy == "PACK"


def test_all_after_the_dashes_is_the_command_untouched():
    command = ["ls", "--name", "--", "", "a b", "*", "$HOME", "--help"]
    assert job("--", *command).command == command
    assert job("--name", "n", "echo", "hi").command == ["echo", "hi"]


def test_a_job_gets_the_environment_less_what_only_holds_here(monkeypatch):
    local = {"DISPLAY": ":0", "SSH_AUTH_SOCK": "/s", "TMPDIR": "/t", "COHORTQ_URL": "redis://:pw@h", "ODD": "\udcff"}
    for name, value in (local | {"KEPT": "yes"}).items():
        monkeypatch.setenv(name, value)
    assert job("--", "true").inherited_env.keys() & {*local, "KEPT"} == {"KEPT"}
    clean = job("--clean-env", "--env", "A=b=c", "--env", "TMPDIR", "--", "true").env
    assert clean.pop("COHORTQ_LIMITS") and clean == {"A": "b=c", "TMPDIR": "/t"}


def test_every_variable_that_a_node_overrides_is_refused_and_no_other():
    gang = {"rank": 0, "size": 2, "address": "n1", "port": 1}
    for order, refused in ({}, SET_BY_NODE), ({"gang": gang}, SET_BY_NODE | SET_BY_NODE_IN_GANG):
        _, fixed = slot_environment({"amounts": {}, "tasks": [{"program": {}}], **order}, "n1", [])
        assert {*fixed, *task_environment(SimpleNamespace(workload="1", number=0, attempt=1))} == set(refused)


def test_a_variable_that_is_only_inherited_or_that_the_node_would_keep_is_not_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert job("--env", "PET_NNODES=2", "--env", "CUDA_DEVICE_ORDER=PCI_BUS_ID", "--", "true").env["PET_NNODES"] == "2"


def test_the_usual_queue_yields_to_a_named_one(monkeypatch):
    monkeypatch.setenv("COHORTQ_QUEUE", "usual")
    assert (job("--", "true").queue, job("--queue", "other", "--", "true").queue) == ("usual", "other")


@pytest.mark.parametrize(
    "saved", [b"a b\n\xc3\xa9\n", b"\xef\xbb\xbfa b\r\n\r\n\xc3\xa9", "a b\r\né\r\n \r\n".encode("utf-16")]
)
def test_each_reads_lines_however_they_were_saved(tmp_path, saved):
    (tmp_path / "lines").write_bytes(saved)
    assert job("--each", "lines", "--", "echo", "{}").each == ["a b", "é"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--cpus two -- true", "--cpus: cpu: 'two' is not an amount"),
        ("--mem 1500000 -- true", "--mem: memory: 1500000 has no unit. Write 1500000M"),
        ("--mem 1.5 -- true", "1.5G for gigabytes"),
        ("--mem 4e9 -- true", "has no unit"),
        ("--mem 512Ki -- true", "--mem: 512Ki is too little memory"),
        ("--resource ephemeral-storage=4000000000 -- true", "has no unit"),
        ("--time 90 -- true", "--time: 90 has no unit. Write 90m for minutes, 90s for seconds"),
        ("--selector zone!=a -- true", "can't compare with !="),
        ("--env CUDA_VISIBLE_DEVICES=1 -- true", "ask for them with --gpus"),
        ("--nodes 2 --env PET_MASTER_PORT=1 -- true", "--env: PET_MASTER_PORT is set by the node"),
        ("--cpus 2 --resource cpu=3 -- true", "--resource: cpu is asked for twice"),
        ("--time soon -- true", "--time: 'soon' is not a duration"),
        ("--array 9-1 -- true", "--array: The array's range 9-1"),
        ("--each absent -- true", "--each: absent can't be read"),
        (f"--each {os.devnull} -- true", "has no lines"),
        ("--env A_NAME_ALONE -- true", "--env: 'A_NAME_ALONE' must be written as KEY=VALUE"),
        ("--soft -- true", "--soft needs --node"),
        ("-- echo caf\udce9", "is not UTF-8"),
        ("--name n", "nothing to run"),
        ("python train.py --name n", "Put -- before the command 'python'"),
        ("python train.py --epochs 3", "If it belongs to your command, put -- before that"),
        ("pyhton", "No such file or directory. To run a command, put -- before it"),
        ("--pty -- bash", "--pty needs `cohortq run`"),
        ("a.yaml b.yaml", "one FILE"),
        ("absent.yaml", "absent.yaml can't be read"),
    ],
)
def test_a_mistake_is_named_by_its_flag(args, message):
    with pytest.raises((Refused, click.UsageError)) as refusal:
        read(*args.split())
    assert message in str(refusal.value)


def test_what_is_easily_overlooked_in_a_file_gets_a_notice(tmp_path, capsys):
    (tmp_path / "lines").write_text("a\nb \n")
    (tmp_path / "jobs.yaml").write_text("jobs:\n- command: [echo, '{}']\n  time:\n")
    assert job("--each", "lines", "jobs.yaml").each == ["a", "b "]
    told = capsys.readouterr().err
    assert "spaces at the end, as in 'b '" in told and "time is left empty" in told


def test_a_file_s_jobs_have_labels_to_which_flags_add_and_a_wrong_one_names_its_line(tmp_path):
    (tmp_path / "jobs.yaml").write_text("jobs:\n- command: [a]\n  labels: {project: vision, try: 2}\n")
    assert job("jobs.yaml").labels == {"project": "vision", "try": "2"}
    assert job("--label", "try=3", "--label", "by=ann", "jobs.yaml").labels == {
        "project": "vision",
        "try": "3",
        "by": "ann",
    }
    (tmp_path / "jobs.yaml").write_text("jobs:\n- command: [a]\n  labels: {a=b: c}\n")
    with pytest.raises(Refused, match=r"jobs.yaml.*3.*labels.*holds `=`"):
        read("jobs.yaml")


def test_a_job_of_a_file_follows_those_it_waits_for_and_flags_win(tmp_path):
    (tmp_path / "jobs.yaml").write_text("""
jobs:
  - {name: last, command: [c], after: [zoe/middle, older], queue: a, chdir: sub, env: {N: 1}}
  - {name: first, command: [a], resources: {gpus: 1}, user: zoe}
  - {name: middle, command: [b], after: first, user: zoe}
""")
    first, middle, last = map(Submit.model_validate, read("jobs.yaml", "--queue", "b", "--mem", "1G").jobs)
    assert (first.name, middle.name, last.name) == ("first", "middle", "last")
    assert (last.queue, last.chdir, last.env["N"]) == ("b", str(tmp_path / "sub"), "1")
    assert (first.resources, last.resources) == ({"gpu": 1000, "memory": 10**9}, {"cpu": 1000, "memory": 10**9})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("jobs:\n- command: [a]\n- name: b\n  comand: [b]", "line 4: jobs[1].comand: there is no such field. Did you"),
        ("jobs:\n- command: a b", "line 2: jobs[0].command: it must be a list"),
        ("jobs:\n- {name: a, after: b}\n- {name: b, after: a}", "line 2: jobs[0].after: a waits for b waits for a"),
        ("jobs:\n- {name: a}\n- {name: a}\n- {after: a}", "line 4: jobs[2].after: 2 jobs in this file are named 'a'"),
        ("jobs:\n- command: [a]\n  time: 90", "line 3: jobs[0].time: 90 has no unit"),
        ("jobs:\n- command: [a]\n  array: 1 2 3", "line 3: jobs[0].array: '1 2 3' has a space between digits"),
        ("jobs:\n- command: [a]\n  resources: {memory: 4000}", "line 3: jobs[0].resources.memory: 4,000 bytes"),
        ("jobs:\n- command: [a]\n  env: {COHORTQ_INDEX: 3}", "line 3: jobs[0].env: COHORTQ_INDEX is set by the node"),
        ("jobs:\n- {command: [a], tolerations: ['a,b']}", "Give each taint by itself"),
        ("queues: {a: {max_time: 90}}\njobs: [{command: [a]}]", "line 1: queues.a.max_time: 90 has no unit"),
        ("jobs:\n- command: [a]\n  output: %x.out", "line 3: this is not YAML: text that starts with @ or % needs"),
        ("jobs: {a: 1}", "line 1: jobs: it must be a list"),
        ("queues: {a: {quota: {cpu: x}}}\njobs: [{command: [a]}]", "line 1: queues.a.quota"),
        ("queues: {a: {}}", "has no `jobs`"),
        ("echo hi", "put -- before it"),
    ],
)
def test_a_mistake_in_a_file_is_named_by_its_line_and_field(tmp_path, text, message):
    (tmp_path / "jobs.yaml").write_text(text)
    with pytest.raises(Refused) as refusal:
        read("jobs.yaml")
    assert message in str(refusal.value)


@pytest.mark.parametrize("field", ["restarts", "retries", "held", "strategy", "signal", "lost_after"])
def test_any_field_that_is_left_empty_counts_as_not_set(tmp_path, field):
    (tmp_path / "empty.yaml").write_text(f"jobs:\n- command: [echo]\n  {field}:\n")
    (tmp_path / "absent.yaml").write_text("jobs:\n- command: [echo]\n")
    assert job("empty.yaml") == job("absent.yaml")


@pytest.mark.parametrize("text", ["echo hi", "#SBATCH -c 2\necho `date`\n", "def main():\n  pass\n", ""])
def test_a_script_with_no_interpreter_line_is_told_to_add_one(tmp_path, text):
    (tmp_path / "job.sh").write_text(text)
    with pytest.raises(Refused, match="A script must start with a line such as #!/bin/sh"):
        read("job.sh")


def test_exec_too_says_where_the_flags_of_a_command_go():
    with pytest.raises(click.UsageError, match="If it belongs to your command, put -- before that"):
        exec_command.make_context("exec", ["train", "ls", "-l"])


def test_a_folder_that_exists_is_marked_as_one_for_the_scheduler_to_refuse(tmp_path):
    (tmp_path / "work/logs").mkdir(parents=True)
    assert job("--chdir", "work", "--output", "logs", "--", "true").output == "logs/"
    assert job("--chdir", "work", "--error", "work", "--", "true").error == "work"
