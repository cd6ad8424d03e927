"""Commands and scripts print here what they printed beside a real Slurm."""

import pytest

from tests.cli.slurm.cases import read_cases, run_cases
from tests.harness import PATIENCE_S


@pytest.mark.timeout(400)
def test_every_case_gives_slurms_answer(slurm_cluster, tmp_path):
    """They are one test, so that they overlap on one cluster however the tests are spread over processes."""
    cases = read_cases()
    printed = run_cases(cases, tmp_path, slurm_cluster.cli.env, PATIENCE_S)
    wrong = [
        f"=== {name}\n--- Slurm\n{answer}--- here\n{printed[name][0]}--- stderr\n{printed[name][1]}"
        for name, _, answer in cases
        if printed[name][0] != answer
    ]
    assert len(cases) >= 40 and not wrong, "\n".join(wrong)
