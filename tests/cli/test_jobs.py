"""The commands, on a real cluster."""

import json
import shutil
import signal
import subprocess
from subprocess import PIPE

import pytest

from tests.harness import COHORTQ, PATIENCE_S, eventually, is_running


def sh(script):
    return "--", "sh", "-c", script


def test_run_passes_on_output_and_exit_codes_and_explains_other_endings(cluster):
    def run(*args):
        done = cluster.cli("run", *args, check=False, text=False, input=b"")
        return done.returncode, done.stdout, done.stderr

    assert run(*sh(r"printf 'a\377\000'; echo b >&2; exit 7")) == (7, b"a\xff\x00", b"b\n")
    assert run(*sh("kill -9 $$")) == (137, b"", b"")
    code, _, told = run("--", "no-such-program")
    assert code == 127 and b"no-such-program" in told
    code, _, told = run("--time", "0.2s", *sh("trap 'exit 0' TERM; sleep 60 & wait"))
    assert code != 0 and b"time limit" in told
    code, _, told = run("--signal", "USR1", *sh("kill -USR1 $$"))
    assert code == 128 + signal.SIGUSR1 and b"died of SIGUSR1, which is its --signal" in told
    code, said, told = run("--retries", "2", *sh("echo $COHORTQ_ATTEMPT; test $COHORTQ_ATTEMPT = 3"))
    assert (code, said) == (0, b"1\n2\n3\n") and b"starts attempt 3" in told


def test_run_says_why_it_waits_and_follows_a_drained_job_to_another_node(make_cluster):
    cluster = make_cluster(nodes=2)
    cluster.cli("cordon", "n2")
    script = sh("echo $COHORTQ_NODE; test $COHORTQ_NODE = n2 || sleep 60")
    run = cluster.cli.start("run", "--name", "moved", "--hold", *script, stdout=PIPE, stderr=PIPE)
    assert "held" in run.stderr.readline()

    cluster.cli("release", "moved")
    assert run.stdout.readline() == "n1\n"
    cluster.cli("drain", "n1")
    cluster.cli("uncordon", "n2")

    assert (run.communicate(timeout=PATIENCE_S)[0], run.returncode) == ("n2\n", 0)


def test_run_says_once_why_no_node_could_hold_a_job(cluster):
    run = cluster.cli.start("run", "--cpus", "64", "--", "true", stderr=PIPE)
    assert run.stderr.readline().endswith("It asks for 64 cpu, but the largest node (n1) has 2.\n")
    job = cluster.await_event("workload.submitted")["workload"]
    cluster.cli("hold", job)
    assert run.stderr.readline() == f"Job {job} waits: It is held until it is released.\n"


def test_run_says_when_redis_is_away_and_carries_on_when_it_is_back(server, cluster):
    script = sh("echo began; until test -e go; do sleep 0.05; done")
    run = cluster.cli.start("run", *script, stdout=PIPE, stderr=PIPE)
    assert run.stdout.readline() == "began\n"

    server.kill()
    assert "Redis is out of reach" in run.stderr.readline()
    server.start()

    (cluster.cli.folder / "go").touch()
    assert run.wait(PATIENCE_S) == 0


def test_ctrl_c_cancels_the_job_and_so_does_a_closed_pipe(cluster):
    run = cluster.cli.start("run", *sh("echo $$; exec sleep 60"), stdout=PIPE)
    pid = int(run.stdout.readline())
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE_S) == 130 and not is_running(pid)

    run = cluster.cli.start("run", *sh("while echo y; do sleep 0.01; done"), stdout=PIPE)
    run.stdout.close()
    assert run.wait(PATIENCE_S) == 141
    assert [ended["outcome"] for ended in cluster.events("workload.ended")] == ["cancelled", "cancelled"]


def test_an_array_gets_a_summary_and_only_its_failed_tasks_run_again(cluster):
    (cluster.cli.folder / "words").write_text("ok\nbad\nok\nworse\n")
    script = sh('test $0 = ok -o -e mended || { echo "no $0" >&2; exit 3; }; echo $COHORTQ_INDEX $0 $HUE >> done')
    flags = "--name", "words", "--each", "words", "--tolerate", "spot", "--cpus", "0.5", "--env", "HUE=red"

    done = cluster.cli("run", *flags, *script, "{}", check=False)

    assert done.returncode == 3 and "4/4 done" in done.stderr and "\x1b" not in done.stderr
    assert "2 succeeded, 2 failed" in done.stdout and "| no " in done.stdout and "(2 of 4): 1,3" in done.stdout
    assert "Failed tasks (2 of 4): 1,3" in cluster.cli("wait", "words", check=False).stderr
    (cluster.cli.folder / "mended").touch()
    cluster.cli("wait", cluster.cli("rerun", "--failed", "words").stdout.strip())
    lines = sorted((cluster.cli.folder / "done").read_text().splitlines())
    assert lines == ["0 ok red", "1 bad red", "2 ok red", "3 worse red"]
    first, again = cluster.events("workload.submitted")
    assert (first["bundles"], first["tolerations"]) == (again["bundles"], again["tolerations"])
    assert "no failed task" in cluster.cli.refusal("rerun", "--failed", "words")


def test_a_line_takes_the_place_of_an_argument_and_stays_text(cluster):
    cluster.cli("run", "--name", "rates", "--each", "-", "--", "echo", "{}", "d = {}", input="0.1\n$(id) {}\n")

    assert cluster.cli("logs", "rates").stdout == "0.1 d = {}\n$(id) {} d = {}\n"


@pytest.mark.parametrize("redirection", ["> /dev/full", ">&-"])
def test_output_that_cannot_be_written_is_one_message_and_a_failure(cluster, redirection):
    for args in ["run", "--", "echo", "hi"], ["list", "--all"]:
        command = ["sh", "-c", f'"$@" {redirection}', "sh", *COHORTQ, *args]
        done = subprocess.run(command, env=cluster.cli.env, capture_output=True, text=True, timeout=PATIENCE_S)

        [message] = done.stderr.splitlines()
        assert done.returncode == 2 and message.startswith("cohortq: The output can't be written: ")


def test_commands_that_act_print_the_result_as_json(cluster):
    cli = cluster.cli
    [ran] = json.loads(cli("run", "--json", "--name", "a", *sh("echo out; echo err >&2")).stdout)["jobs"]
    assert (ran["name"], ran["state"]) == ("a", "succeeded")
    source = {"index": 0, "attempt": 1, "rank": 0, "node": "n1"}
    assert cli.json("logs", "a") == [source | {"stdout": "out\n", "stderr": "err\n"}]
    assert cli.json("wait", "a") == {"jobs": [ran]}
    assert cli.json("cordon", "n1")["state"] == "cordoned"
    again = cli.json("rerun", "a")["id"]
    assert cli.json("priority", again, "-5")["jobs"][0]["priority"] == -5
    assert cli.json("cancel", again)["jobs"][0]["state"] == "cancelled"


def test_a_file_with_one_bad_job_applies_and_submits_nothing(cluster):
    file = cluster.cli.folder / "jobs.yaml"
    file.write_text("""\
queues: {lab: {quota: {cpu: 1}}}
jobs:
  - {name: second, queue: lab, command: [cat, made], after: [first]}
  - {name: first, queue: lba, command: [touch, made]}
""")
    refusal = cluster.cli.refusal("submit", "jobs.yaml")
    assert "jobs.yaml, line 4: jobs[1]" in refusal and "Did you mean 'lab'" in refusal
    file.write_text(file.read_text().replace("lba", "lab"))
    assert "n1" in cluster.cli("submit", "--dry-run", "jobs.yaml").stdout
    assert cluster.events("workload.submitted") == cluster.events("quotas.applied") == []

    done = cluster.cli("run", "jobs.yaml")
    assert "2 succeeded" in done.stdout and done.stderr.startswith("queue lab: created")


def test_submit_prints_only_the_id_and_warns_at_once_of_a_job_that_no_node_could_hold(cluster):
    done = cluster.cli("submit", "--cpus", "64", "--", "true")

    assert done.stdout == f"{cluster.await_event('workload.submitted')['workload']}\n"
    assert "64 cpu" in done.stderr
    assert "--strategy: " in cluster.cli.refusal("submit", "--nodes", "2", "--strategy", "tight", "--", "true")
    assert cluster.cli("wait", done.stdout.strip(), "--timeout", "0.1", check=False).returncode == 124


def test_waiting_jobs_can_be_held_reordered_and_cancelled(make_cluster):
    cluster = make_cluster(nodes=0)
    jobs = {name: cluster.submit("true", name=name, user="bo") for name in ("a", "b", "c", "d")}
    cluster.cli("priority", "bo/a", "-5")
    cluster.cli("hold", "bo/c")
    assert "--force" in cluster.cli.refusal("cancel", "bo/d")
    cluster.cli("cancel", "--force", "bo/d")

    cluster.start_node("n1", "cpu=1")

    cluster.cli("wait", "bo/a", "bo/b")
    assert [started["workload"] for started in cluster.events("task.started")] == [jobs["b"], jobs["a"]]
    done = cluster.cli("wait", "bo/a", "bo/d", check=False)
    assert done.returncode == 1 and "was cancelled" in done.stderr
    assert "no job" in cluster.cli.refusal("wait", "nobody")


def test_why_leads_from_a_job_that_waited_to_who_held_it_up_and_names_the_moment_asked_for(cluster):
    hog = cluster.submit(name="hog", resources={"cpu": 2}, reserve=True)
    late = cluster.submit("true", name="late")
    cluster.cli("cancel", hog)
    cluster.outcome(late)

    hint = cluster.cli("why", "late").stdout.split("held it up: cohortq ")[1]
    assert f"hog (job {hog})" in cluster.cli(*hint.split()).stdout
    early = cluster.cli("why", "late", "--at", "2020-01-02T03:04").stdout
    assert early.startswith(f"late (job {late}), at 2020-01-02 03:04:00") and early.endswith(f"(event {late}).\n")


def test_the_built_in_queue_is_listed_only_while_it_takes_or_has_work(cluster):
    old = cluster.submit("true", held=True)
    cluster.publish({"type": "quotas.applied", "queues": {"lab": {}}})
    assert [queue["name"] for queue in cluster.cli.json("queues")] == ["default", "lab"]
    cluster.cli("cancel", old)
    assert [queue["name"] for queue in cluster.cli.json("queues")] == ["lab"]


def test_publish_reports_each_refusal_by_its_line_and_accepts_the_rest(cluster):
    good = json.dumps({"type": "workload.submitted", "command": ["true"], "key": "k"})
    lines = [good, "{broken", '{"type": "workload.admitted"}', "", "7", good]

    done = cluster.cli("publish", "-", input="\r\n".join(lines), check=False)

    assert done.returncode == 2
    assert [f"stdin, line {number}" in done.stderr for number in range(1, 7)] == [False, True, True, False, True, False]
    job, again = done.stdout.split()
    assert job == again and cluster.outcome(job) == "succeeded"


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is not installed")
def test_a_job_published_with_redis_cli_runs_once_for_its_key_whatever_else_is_published(server, cluster):
    event = '{"type":"workload.submitted","name":"a","command":["echo","hi"],"resources":{"cpu":1},"key":"k1"}'
    for text in (event, event, "not json"):
        xadd = ["redis-cli", "-s", server.socket, "XADD", "cohortq:{default}:inbox", "*", "event", text]
        subprocess.run(xadd, check=True, capture_output=True)

    eventually(lambda: cluster.events("event.rejected"))

    cluster.cli("wait", "a")
    assert cluster.cli("logs", "a").stdout == "hi\n"
    assert len(cluster.events("task.started")) == 1
