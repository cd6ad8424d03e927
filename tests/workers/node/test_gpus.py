"""Detecting GPUs, and taking out those that fail."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from cohortq.events.errors import Refused
from cohortq.workers.node.gpus import Gpus


@pytest.fixture
def cards(monkeypatch):
    """Four GPUs, in the place of the driver's."""
    cards = [SimpleNamespace(uuid=f"GPU-{letter * 8}", used=1, total=80, error=0) for letter in "abcd"]

    def answering(card):
        if card.error:
            raise pynvml.NVMLError(card.error)
        return card

    def not_found(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", cards.__len__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: answering(cards[index]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", not_found)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda card: card.uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", answering)
    return cards


@pytest.mark.parametrize(
    ("visible", "ids"),
    [(None, "0 1 2 3"), ("3,1", "3 1"), ("", ""), ("-1", ""), ("2,9,1", "2"), ("GPU-cc, 0", "GPU-cc 0")],
)
def test_a_node_offers_only_the_gpus_that_its_worker_may_see(cards, monkeypatch, visible, ids):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus = Gpus({})
    assert gpus.ids(list(range(gpus.count))) == ids.split()
    assert gpus.labels() == ({"gpu-model": "H100-80GB-HBM3"} if ids else {})


def test_a_filled_gpu_goes_by_the_nodes_own_number(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    cards[0].used = cards[3].used = 70
    assert Gpus({}).readings().filled == {1}


def test_declared_gpus_need_no_real_ones_but_stay_within_the_workers_list(cards, monkeypatch):
    cards.clear()
    assert Gpus({"gpu": 2000}).ids([0, 1]) == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert Gpus({"gpu": 2000}).ids([1]) == ["7"]
    with pytest.raises(Refused, match="CUDA_VISIBLE_DEVICES=5,7 lists fewer"):
        Gpus({"gpu": 3000})


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION])
def test_one_gpus_error_leaves_the_others_offered_under_their_uuids(cards, error):
    cards[1].error = error
    gpus = Gpus({})
    assert gpus.ids(list(range(gpus.count))) == [cards[index].uuid for index in (0, 2, 3)]
    assert gpus.readings().failed == set() and gpus.readings().fault.startswith("GPU 1 is out of service")
    assert Gpus({"gpu": 4000}).readings().failed == {3}


def test_the_workers_own_list_counts_gpus_as_cuda_does(cards, monkeypatch):
    cards[0].error = cards[1].error = pynvml.NVML_ERROR_NO_PERMISSION
    cards[3].used = 70
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert (Gpus({}).ids([0, 1]), Gpus({}).readings()) == (["0", "1"], ({1}, set(), None))


def test_a_gpu_that_is_lost_later_is_out_until_it_answers_again_and_one_that_hides_its_memory_is_not(cards):
    gpus = Gpus({})
    cards[2].error, cards[3].error = pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED
    gpus.look()
    assert gpus.readings() == (set(), {2}, "GPU 2 is out of service (NVML: GPU is lost).")
    cards[2].error = 0
    gpus.look()
    assert gpus.readings() == (set(), set(), None)


def stub_nvml(folder):
    """Build the stub library, and return the environment in which a worker loads it."""
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_name("stub_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", f'-DFOLDER="{folder}"', "-o", library, source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.skipif(not shutil.which("cc"), reason="The stub library needs a C compiler.")
def test_with_a_stub_library_a_lost_gpu_gets_no_job_and_nodes_and_status_say_why(make_cluster, tmp_path):
    cluster = make_cluster(nodes=0, env=stub_nvml(tmp_path))
    cli = cluster.cli
    cli.env.pop("CUDA_VISIBLE_DEVICES", None)
    (tmp_path / "lost0").touch()
    cluster.start_node("n1")
    (tmp_path / "lost1").touch()
    (tmp_path / "mismatch").touch()
    cluster.start_node("n2")
    cluster.await_event("node.gpus_failed", node="n1", devices=[0])
    assert cli("run", "--gpus", 1, "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "GPU-2\n"
    assert [node["capacity"].get("gpu") for node in cli.json("nodes")] == [1, None]
    for told in cli("nodes").stdout, cli("status").stdout:
        assert "GPU 0 is out of service" in told and "GPU 1 is out of service (NVML: GPU is lost)" in told
        assert "Driver/library version mismatch" in told
