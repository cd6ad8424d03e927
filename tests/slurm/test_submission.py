"""From a script's directives to the job that is submitted."""

from datetime import datetime

import pytest

from cohortq.events.errors import Refused
from cohortq.events.values.scripts import parse_script
from cohortq.slurm.directives import read_directives
from cohortq.slurm.job_options import SBATCH_OPTIONS
from cohortq.slurm.notation import parse_moment, parse_time_limit
from cohortq.slurm.submission import batch_job

GIB = 1 << 30
NODES = [
    {"name": name, "state": "ready", "capacity": {"cpu": cpus, "gpu": gpus, "memory": 64 * GIB}, "labels": labels}
    for name, cpus, gpus, labels in [
        ("big", 64, 0, {"arch": "zen4", "ssd": "true"}),
        ("g1", 16, 4, {"arch": "icelake", "gpu-model": "A100-SXM4-80GB"}),
        ("g2", 16, 4, {"arch": "icelake", "gpu-model": "A100-SXM4-80GB"}),
    ]
]


def directives(*lines):
    return read_directives("\n".join(["#!/bin/sh", *lines, "true"]), "job.sh")


def job(line, **flags):
    return batch_job(directives(f"#SBATCH {line}").options, flags, lambda: NODES)


def asked(line, **flags):
    """The CPUs, GPUs and GiB of each node."""
    return [(each["cpu"], each["gpu"], each["memory"] / GIB) for each in job(line, **flags).fields["bundles"]]


@pytest.mark.parametrize(
    ("line", "nodes"),
    [
        ("", [(1, 0, 0)]),
        ("--gres=gpu:2 --mem=4G -c 8", [(8, 2, 4)]),
        ("--gres=gpu --mem=1024", [(1, 1, 1)]),
        ("-N2 --ntasks-per-node=4 --gpus-per-task=1 -c3 --mem-per-cpu=1G", [(12, 4, 12)] * 2),
        ("-N2 --gpus-per-node=a100:2 --cpus-per-gpu=4 --mem-per-gpu=8G", [(8, 2, 16)] * 2),
        ("-N2 -n3", [(2, 0, 0), (1, 0, 0)]),
        ("-n8 --ntasks-per-node=4", [(4, 0, 0)] * 2),
        ("-n32", [(32, 0, 0)]),
        ("-n32 -C icelake", [(16, 0, 0)] * 2),
        ("--gpus=8", [(1, 4, 0)] * 2),
        ("--gpus=2 --ntasks-per-gpu=2", [(4, 2, 0)]),
        ("-N2 -n1", [(1, 0, 0)]),
        ("--exclusive", [(64, 0, 0)]),
        ("--exclusive --gres=gpu:1 --mem=0", [(16, 1, 0)]),
        ("--exclusive -w g1", [(16, 0, 0)]),
    ],
)
def test_a_job_asks_each_node_for_what_slurm_would_give_it(line, nodes):
    assert asked(line) == nodes


def test_flags_win_over_directives_and_the_jobs_variables_follow_them():
    flags = {"name": "mine", "replicas": 2, "resources": {"cpu": "4"}, "array": "7", "time": "1h"}
    fields = job("-J theirs -n1 -c2 --mem-per-cpu=1G --gres=gpu:1 -a 0-3 -t 5", **flags).fields
    assert (fields["name"], fields["array"], fields["time"]) == ("mine", "7", "1h")
    assert fields["bundles"] == [{"cpu": "4", "gpu": 1, "memory": 4 * GIB}] * 2
    variables = [fields["env"][f"SLURM_{name}"] for name in ("JOB_NAME", "NNODES", "CPUS_PER_TASK", "ARRAY_TASK_MAX")]
    assert variables == ["mine", "2", "4", "7"]


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("--nice --no-requeue", {"priority": -100, "restarts": 0}),
        (
            "-d afterok:1:2_3,afternotok:4,5,singleton",
            {"after": ["1", "2_3"], "after_failure": ["4"], "after_any": ["5"]},
        ),
        ("--signal=B:SIGUSR1@90", {"signal": "USR1@90"}),
        ("--signal=USR2@90 -t 1", {"signal": "srun:USR2@30"}),
        ("-C 'ssd&(zen4|icelake)'", {"selector": {"ssd": ["true"], "arch": ["icelake", "zen4"]}}),
        ("--gres=gpu:a100:2", {"selector": {"gpu-model": ["A100-SXM4-80GB"]}}),
        ("-x g[1-2]", {"affinity": {"node": "big"}}),
        ("-J 12 -A lab", {"name": "job-12", "labels": {"job-name": "12", "account": "lab"}}),
    ],
)
def test_an_option_becomes_cohortqs_own_field(line, fields):
    assert job(line).fields.items() >= fields.items()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--reservation=course", "job.sh, line 2: --reservation is not supported"),
        ("--bb=x", "'--bb' is not supported"),
        ("--tmie=5", "'--tmie' is not supported"),
        ("--m=5", "--m is ambiguous"),
        ("-t 2h", "--time: '2h' is not a time as Slurm writes it"),
        ("--time=", "--time: '' is not a time"),
        ("-c $CPUS", "--cpus-per-task: '\\$CPUS' is not a whole number"),
        ("--mem=1G --mem-per-cpu=1G", "contradict"),
        ("-d afterok:", "must name jobs"),
        ("-d afterok:1?afterok:2", "is not supported"),
        ("-p a,b", "a list is not supported"),
        ("-m cyclic", "--distribution: 'cyclic' is not supported"),
        ("--gres=gpu:a10:1", "'a10' is no label of any node"),
        ("-C 'ssd&zen4|icelake'", "is not supported"),
        ("hetjob", "hetjob is not supported"),
        ("-J two words", "'words' is not an option"),
        ("\N{EN DASH}time=5", "is not an option"),
        ("-J\N{NO-BREAK SPACE}x", "can't be read"),
        ("-J \N{LEFT DOUBLE QUOTATION MARK}x\N{RIGHT DOUBLE QUOTATION MARK}", "typographic quote"),
        ("-J 'open", "isn't closed"),
    ],
)
def test_what_is_wrong_or_lacking_is_refused_by_name(line, said):
    with pytest.raises(Refused, match=said):
        job(line)


def test_what_changes_nothing_gets_a_notice():
    assert SBATCH_OPTIONS.notices(directives("#SBATCH --mail-type=END -t 5").options) == [
        "--mail-type changes nothing here: cohortq sends no mail."
    ]


@pytest.mark.parametrize("lines", [["  #SBATCH -t 5"], ["#sbatch -t 5"], ["set -e", "#SBATCH -t 5"]])
def test_a_directive_that_slurm_would_pass_over_is_passed_over_with_a_notice(lines):
    options, [notice], _ = directives(*lines)
    assert options == {} and f"line {len(lines) + 1}: not read" in notice


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_directives_are_read_whatever_ends_their_lines(ending):
    script = parse_script(ending.join(["#!/bin/sh", "#SBATCH -J a", "#SBATCH -t 5", "true", ""]))
    assert read_directives(script, "job.sh").options == {"job-name": "a", "time": "5"}


def test_a_bare_time_is_minutes_and_every_time_is_rounded_up_to_them():
    written = ["90", "1:30", "0:3601", "1:00:00", "2-0", "1-12:30", "0", "UNLIMITED"]
    assert list(map(parse_time_limit, written)) == [5400, 120, 3660, 3600, 172_800, 131_400, None, None]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("now+60", "2030-03-05T12:31"),
        ("now+2hours", "2030-03-05T14:30"),
        ("16:00", "2030-03-05T16:00"),
        ("9:00 AM", "2030-03-06T09:00"),
        ("midnight", "2030-03-06T00:00"),
        ("2030-04-01T08:00:00", "2030-04-01T08:00"),
        ("04/01", "2030-04-01T00:00"),
        ("040131", "2031-04-01T00:00"),
    ],
)
def test_a_start_is_read_as_slurm_reads_it(written, meant):
    now = datetime(2030, 3, 5, 12, 30).timestamp()
    assert parse_moment(written, now, ahead=True) == datetime.fromisoformat(meant).timestamp()
