"""The examples that use other libraries."""

import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.fixture
def play(shared_cluster):
    def run(name):
        example = [sys.executable, ROOT / "examples" / name]
        ended = subprocess.run(example, env=shared_cluster.cli.env, capture_output=True, text=True, timeout=110)
        assert ended.returncode == 0, ended.stderr
        return ended

    return run


def test_the_parameter_server_finds_the_weights(play):
    pytest.importorskip("numpy")
    ended = play("parameter_server.py")
    assert ended.stdout.endswith("After 200 updates, the weights are [2.0, -3.0, 0.5].\n")
    assert sorted(ended.stderr.splitlines()) == ["Worker 0 is done.", "Worker 1 is done."]


def test_the_tree_of_reductions_sums_its_arrays(play):
    pytest.importorskip("numpy")
    assert play("tree_reduction.py").stdout == f"The mean of the sum is {sum(range(32))}.\n"


def test_the_grid_search_fits_on_the_cluster(play, client):
    pytest.importorskip("sklearn")
    assert play("grid_search.py").stdout.startswith("The best of 6 is {'C': 1, 'kernel': 'linear'}")
    assert any("_fit_and_score" in event.get("program", {}).get("function", "") for event in client.events())
