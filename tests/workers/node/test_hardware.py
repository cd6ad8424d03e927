"""Finding out what a machine has."""

import pytest

from cohortq.workers.node.hardware import detect_cpu_and_memory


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
