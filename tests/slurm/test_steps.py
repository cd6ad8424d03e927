"""Where srun puts its tasks."""

import pytest

from cohortq.slurm.allocation import NodeShare
from cohortq.slurm.job_options import SRUN_OPTIONS
from cohortq.slurm.steps import Placement, read_step, spread, step_tasks

NAMES = ["g2", "g1"]
SHARES = [NodeShare(tasks=2, cpus=8, gpus=2)] * 2
JOB = {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2", "SLURM_CPUS_PER_TASK": "4"}


def step(line, **variables):
    return read_step(SRUN_OPTIONS.read(line.split())[0], SHARES, NAMES, JOB | variables)


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("", {0: 2, 1: 2}),
        ("-n2", {0: 1, 1: 1}),
        ("-N1", {0: 2}),
        ("--ntasks-per-node=1", {0: 1, 1: 1}),
        ("-n16", {0: 8, 1: 8}),
        ("-n1 -w g1", {1: 1}),
        ("-n2 -x g2", {1: 2}),
        ("-n3 -c8", None),
        ("-n1 --gres=gpu:3", None),
    ],
)
def test_a_step_takes_its_size_from_its_options_and_else_from_its_job(line, counts):
    assert spread(step(line), {0: (8, 2), 1: (8, 2)}) == counts


def test_a_step_goes_where_other_steps_have_left_room():
    assert spread(step("-n1 --gpus=1"), {0: (8, 0), 1: (4, 1)}) == {1: 1}


@pytest.mark.parametrize(
    ("variables", "seen"), [({}, [None] * 4), ({"SLURM_GPUS_PER_TASK": "1"}, [[0], [1], [0], [1]])]
)
def test_a_task_sees_all_gpus_of_its_node_unless_they_were_asked_for_by_task(variables, seen):
    tasks = step_tasks(step("", **variables), 0, Placement({0: 2, 1: 2}, {0: [0, 1], 1: [0, 1]}), NAMES)
    assert [task.gpus for task in tasks] == seen
