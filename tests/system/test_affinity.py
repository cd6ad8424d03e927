"""Node affinity on 4 real nodes of 4 CPUs."""

import os
import time
from collections import Counter

import pytest

from cohortq import Client
from tests.harness import PATIENCE_S, eventually


@pytest.fixture
def client(make_cluster):
    with Client(make_cluster(nodes=4, resources="cpu=4").url) as client:
        yield client


def test_soft_affinity_fills_its_node_and_then_every_other_slot(client, tmp_path):
    def hold_a_slot(number):
        (tmp_path / f"on-{os.environ['COHORTQ_NODE']}-{number}").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return os.environ["COHORTQ_NODE"]

    nodes = client.options(node="n3", soft=True).map(hold_a_slot, range(64), timeout=PATIENCE_S)
    try:
        eventually(lambda: len(list(tmp_path.glob("on-*"))) == 16)
        at_once = Counter(path.name.split("-")[1] for path in tmp_path.glob("on-*"))
    finally:
        (tmp_path / "go").touch()

    assert at_once == {"n1": 4, "n2": 4, "n3": 4, "n4": 4}
    assert list(nodes)[:4] == ["n3"] * 4


def test_hard_affinity_keeps_all_calls_on_its_node_even_if_they_ask_for_nothing(client):
    def node(_):
        return os.environ["COHORTQ_NODE"]

    for resources in {"cpu": 1}, {}:
        assert set(client.options(node="n3", resources=resources).map(node, range(64), timeout=PATIENCE_S)) == {"n3"}
