"""Finding out what a machine has."""

from types import SimpleNamespace

import pynvml
import pytest

from cohortq.events.errors import Refused
from cohortq.workers.node.hardware import Gpus, detect_cpu_and_memory


@pytest.fixture
def cards(monkeypatch):
    """Four GPUs, in the place of the driver's."""
    cards = [SimpleNamespace(uuid=f"GPU-{letter * 8}", used=1, total=80) for letter in "abcd"]

    def not_found(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", cards.__len__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", cards.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", not_found)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda card: card.uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card: card)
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
    assert Gpus({}).filled() == {1}


def test_declared_gpus_need_no_real_ones_but_stay_within_the_workers_list(cards, monkeypatch):
    cards.clear()
    assert Gpus({"gpu": 2000}).ids([0, 1]) == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert Gpus({"gpu": 2000}).ids([1]) == ["7"]
    with pytest.raises(Refused, match="CUDA_VISIBLE_DEVICES=5,7 lists fewer"):
        Gpus({"gpu": 3000})


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "4096"}),
        (
            "4:memory:/a\n1:cpu:/",
            {"cpu/cpu.cfs_quota_us": "500", "cpu/cpu.cfs_period_us": "1000", "memory/memory.limit_in_bytes": "4096"},
        ),
    ],
)
def test_the_limits_of_a_control_group_and_its_ancestors_count(tmp_path, groups, files):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert detect_cpu_and_memory(tmp_path) == {"cpu": 1000, "memory": 4096}
